"""From a few dicts to their features, in one call."""

from manyhot.arrays import Array
from manyhot.data.kernels.characters import has_loose_mark
from manyhot.data.kernels.features import AS_OPEN, AS_TIME, NO_FAULT, write_features
from manyhot.data.kernels.python_rows import copy_cells
from manyhot.data.kernels.times import ANY_ORDER, NEEDS_ORDER, NO_DIGITS, read_times
from manyhot.data.kernels.tokens import Out
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import ZERO
from manyhot.kernels.compiler.jit import kernel_holding_gil


@kernel_holding_gil
def request_features(
    dicts: int,
    rows: int,
    model: tuple[Array, Array, Array, Array | None, Array],
    work: tuple[Array, Array, Array, Array, Array],
    times: Array | None,
    time_work: tuple[Array, Array, Array] | None,
    no_times: Array,
    offsets: Array,
    out: Out,
) -> bool:
    """`dicts` is the address of a tuple. Returns False for anything unusual or too large."""
    plan, crosses, tables, letters, objects = model
    text, spans, spare, short, number = work
    if not copy_cells(dicts, rows, objects, text, spans, number):
        return False
    if rows and has_loose_mark(text, ZERO, ZERO + spans[rows - 1, -1, 1]):
        return False
    seconds = no_times
    if times is not None and time_work is not None:
        parts, one_column, shows = time_work
        seconds = times
        for field in range(len(plan)):
            step = plan[field]
            if step["role"] != AS_TIME and step["role"] != AS_OPEN:
                continue
            order, zone = step["order"], tables[step["table_start"] : step["table_end"]]
            respelled = step["spreadsheet_dates"] & (step["role"] == AS_TIME)
            with_offset = read_times(
                text,
                spans[:rows],
                field,
                order,
                (step["compact_times"], step["further_times"], step["zone_names"], respelled),
                zone,
                parts,
                one_column,
                shows,
            )
            if with_offset >= 0 and not step["has_zone"]:
                return False
            knows_order = order != ANY_ORDER and order != NO_DIGITS
            for row in range(rows):
                times[row, step["time"]] = one_column[row]
                open_order = shows[row] == NEEDS_ORDER and knows_order
                if shows[row] != ANY_ORDER and shows[row] != order and not open_order:
                    return False
    style = ZERO + COMMA_UNKNOWN
    written, _, fault = write_features(
        text,
        spans[:rows],
        seconds,
        plan,
        crosses,
        tables,
        letters,
        style,
        spare,
        short,
        offsets,
        out,
    )
    return written == rows and fault == NO_FAULT
