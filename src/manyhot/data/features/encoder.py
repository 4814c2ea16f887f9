"""Turn blocks of cells into batches, by a schema."""

from collections.abc import Iterator

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.buffers import recycled
from manyhot.data.cells import BadRow, Cells, number_room
from manyhot.data.features.checks import check_cells, check_times, kernel_fault
from manyhot.data.features.composing import composed
from manyhot.data.features.labels import LabelReader, read_bases
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import ClockReader, TimeColumn, order_code
from manyhot.data.features.zones import zone_table
from manyhot.data.kernels import features
from manyhot.data.kernels.features import MAX_ROW_FEATURES
from manyhot.data.kernels.free_text import letter_table
from manyhot.data.kernels.lists import NO_ROOM
from manyhot.data.kernels.tokens import Out
from manyhot.data.kernels.values import COMMA_UNKNOWN

CELLS_AT_ONCE = 512
# A model of many classes has that many outputs for each row of a batch.
_MAX_OUTPUTS = 1 << 21
_ROLE_CODES = {
    "id": features.AS_ID,
    "integer": features.AS_INTEGER,
    "amount": features.AS_AMOUNT,
    "time": features.AS_TIME,
    "open": features.AS_OPEN,
    "multi": features.AS_MULTI,
    "sizes": features.AS_SIZES,
    "vector": features.AS_VECTOR,
    "text": features.AS_TEXT,
    "weighted": features.AS_WEIGHTED,
}


class Encoder:
    """Turns cells into batches. With `labels` it reads labels and weights too.

    Threads share an encoder, so whatever a log's earlier rows settle for its later ones is
    settled after `background.wait_for_earlier`.
    """

    def __init__(self, schema: Schema, labels: LabelReader | None = None) -> None:
        self._schema = schema
        self._labels = labels
        self._names = schema.names
        self._of_many = [column for column in schema.columns if column.holds_many]
        self._composed = [x for x in schema.columns if Rule.COMPOSED_TEXT in x.rules]
        self._plan, self._crosses, self._tables, self._letters = feature_plan(schema)
        self._most_in_row = features.MAX_PER_CELL * len(schema.columns) + len(schema.crosses)
        if any(column.may_hold_many for column in schema.columns):
            self._most_in_row = MAX_ROW_FEATURES
        self._most_rows = _MAX_OUTPUTS // len(schema.classes or schema.labels)
        self._timed = [column for column in schema.columns if column.holds_times]
        self._times = [TimeColumn(column) for column in self._timed]
        self._clock = ClockReader(schema.clock) if schema.clock else None

    def encode_rows(self, cells: Cells) -> Iterator[tuple[Cells, Batch] | BadRow]:
        """Each batch beside its own rows of cells, and between them the rows that are bad."""
        while len(cells):
            try:
                for batch in self.encode(cells):
                    if len(batch) == len(cells):
                        yield cells, batch
                        return
                    yield cells.slice(0, len(batch)), batch
                    cells = cells.slice(len(batch))
            except BadRow as bad:
                row = int(cells.records.searchsorted(bad.record))
                yield from self.encode_rows(cells.slice(0, row))
                yield bad.with_traceback(None)
                cells = cells.slice(row + 1)

    def encode(self, cells: Cells) -> Iterator[Batch]:
        if cells.number_style == COMMA_UNKNOWN:
            cells = cells.with_decimal_mark(self._schema.layout.decimal)
        for own in self._schema.columns if cells.forms or cells.float_bits else self._of_many:
            check_cells(own, cells)
        labels, weights = self._targets(cells)
        bases = read_bases(cells, self._schema)
        cells = composed(cells, self._composed)
        times = np.empty((len(cells), len(self._times)))
        for place, reader in enumerate(self._times):
            times[:, place] = reader.seconds(cells)
            check_times(self._timed[place], cells, times[:, place])
        clock = self._clock_times(cells, times)
        plan = self._plan.copy()
        plan["column"] = [cells.columns[name] for name in self._names]
        width = cells.spans.shape[1]
        short = np.empty((3, max(CELLS_AT_ONCE // width, 1) * width), np.int64)
        done = 0
        while done < len(cells):
            offsets = np.empty(len(cells) - done + 1, np.int64)
            out = self._room(len(cells) - done)
            rows, field, fault = features.write_features(
                cells.text,
                cells.spans[done : done + self._most_rows],
                times[done:],
                plan,
                self._crosses,
                self._tables,
                self._letters,
                cells.number_style,
                number_room(),
                short,
                offsets,
                out,
            )
            if fault < NO_ROOM:
                raise kernel_fault(self._schema.columns[field], cells, done + rows, fault)
            if rows == 0:
                raise BadRow(
                    f"{cells.source}, record {cells.records[done]}: its many-valued cells and "
                    f"crosses pass the limit of {MAX_ROW_FEATURES:,} features in a row",
                    cells.records[done],
                )
            fields, ids, values = (array[: offsets[rows]] for array in out)
            taken = slice(done, done + rows)
            targets = labels[taken], weights[taken], None if bases is None else bases[taken]
            own_times = None if clock is None else clock[taken]
            yield Batch(offsets[: rows + 1], fields, ids, values, *targets, times=own_times)
            done += rows

    def _clock_times(self, cells: Cells, times: Array) -> Array | None:
        """A clock that is no feature is read only where the caller has asked for its cells."""
        clock = self._schema.clock
        if clock is None or self._clock is None or clock.name not in cells.columns:
            return None
        if clock in self._timed:
            return times[:, self._timed.index(clock)]
        return self._clock.times(cells)

    def _room(self, rows: int) -> Out:
        """Arrays for fields, IDs and values. A small block must not hold on to a large one's."""
        size = min((rows + 1) * self._most_in_row + features.SPARE_FEATURES, MAX_ROW_FEATURES)
        memory = recycled((4, size), np.int32)
        return memory[2], memory[:2].reshape(-1).view(np.int64), memory[3].view(np.float32)

    def _targets(self, cells: Cells) -> tuple[Array, Array]:
        if self._labels is None:
            return np.zeros(len(cells), np.float32), np.ones(len(cells))
        return self._labels.read(cells)


def feature_plan(schema: Schema) -> tuple[Array, Array, Array, Array | None]:
    """The columns, crosses, tables and letters of `write_features`."""
    columns = schema.columns
    plan = np.zeros(len(columns), features.PLAN)
    plan["column"] = np.arange(len(plan))
    plan["role"] = [features.AS_FLAG if x.is_flag else _ROLE_CODES[x.role] for x in columns]
    for name in features.RULES:
        rule = Rule[name.upper()]
        plan[name] = [rule in column.rules for column in columns]
    plan["separator"] = [column.mark for column in columns]
    for name in features.SETTINGS:
        plan[name] = [getattr(column, name) for column in columns]
    plan["time"] = np.cumsum([column.holds_times for column in columns]) - 1
    plan["order"] = [order_code(column) if column.holds_times else 0 for column in columns]
    plan["has_zone"] = [column.zone is not None for column in columns]
    tables = [_table(column) for column in columns]
    plan["table_end"] = np.cumsum([len(table) for table in tables])
    plan["table_start"][1:] = plan["table_end"][:-1]
    letters = None
    if any(column.role == "text" for column in columns):
        letters = letter_table()
    elif any(column.may_hold_many for column in columns):
        letters = np.empty(0, np.int32)
    return plan, _crosses(schema), np.concatenate(tables), letters


def _table(column: Column) -> Array:
    if column.holds_times:
        return zone_table(column.zone)
    return np.array([*zip(column.centres, column.scales, strict=True)]).reshape(-1, 2)


def _crosses(schema: Schema) -> Array:
    places = {name: place for place, name in enumerate(schema.names)}
    widest = max(map(len, schema.crosses), default=0)
    crosses = np.full((len(schema.crosses), widest), -1, np.int64)
    for row, members in zip(crosses, schema.crosses, strict=True):
        row[: len(members)] = [places[name] for name in members]
    return crosses
