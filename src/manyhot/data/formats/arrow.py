"""Turn Arrow columns into the cells that a CSV of the same table would hold."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.cells import LIST_SEPARATOR, Cells, excerpt
from manyhot.data.kernels.columns import MAX_INTEGER_LENGTH, spell_integers, write_spans
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import PADDING
from manyhot.errors import InputError

_CELLS_PER_BLOCK = 1 << 18
_MAX_BLOCK_ROWS = 1 << 14
_MAX_BLOCK_BYTES = 2**31 - 1 - PADDING
_TEXTS = (pa.string(), pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType)


def rows_per_block(types: list[Any]) -> int:
    """A list counts as many cells."""
    width = sum(64 if isinstance(kind, _LISTS) else 1 for kind in types)
    return min(max(_CELLS_PER_BLOCK // max(width, 1), 1), _MAX_BLOCK_ROWS)


def arrow_cells(
    columns: dict[str, Any], source: str, *, first_record: int, share_read: float
) -> Cells:
    """`columns` are Arrow arrays of one length."""
    pieces, size, rows = [], 0, len(next(iter(columns.values())))
    edges = recycled((len(columns), rows + 1), np.int32)
    shifts = np.empty(len(columns), np.int64)
    for place, (name, column) in enumerate(columns.items()):
        try:
            if pa.types.is_integer(column.type) and column.type != pa.uint64():
                offsets, content = _integer_buffers(column)
            else:
                column = _as_text(column)
                offsets, content = _buffers(column)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            raise InputError(
                f"{source}: column {excerpt(name)} has the type {column.type}, which cannot be "
                "read; leave it out with --ignore"
            ) from None
        first = int(offsets[0])
        pieces.append(content[first : offsets[-1]])
        edges[place], shifts[place] = offsets, size - first
        size += len(pieces[-1])
        if size > _MAX_BLOCK_BYTES:
            raise InputError(f"{source}: column {excerpt(name)} has cells too long to read")
    spans = recycled((rows, len(columns), 2), np.int32)
    write_spans(edges, shifts, spans)
    text = recycled((size + PADDING,), np.uint8)
    np.concatenate([*pieces, np.zeros(PADDING, np.uint8)], out=text)
    places = {name: place for place, name in enumerate(columns)}
    records = np.arange(first_record, first_record + len(spans))
    forms = {name: "list" for name, column in columns.items() if isinstance(column.type, _LISTS)}
    return Cells(text, spans, places, records, source, COMMA_UNKNOWN, share_read, forms)


def _as_text(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    if isinstance(column.type, _LISTS) and not isinstance(column.type, pa.MapType):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        lists = pa.ListArray.from_arrays(offsets, _as_text(column.flatten()).fill_null(b""))
        column = pc.binary_join(lists, LIST_SEPARATOR.encode())
    elif pa.types.is_floating(column.type):
        # Whole numbers print as integers, where Arrow would turn to exponents; NaN is empty.
        wide = column.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
        integers = pc.if_else(whole, wide, None).cast(pa.int64(), safe=False).cast(pa.string())
        rest = pc.if_else(pc.or_(whole, pc.is_nan(wide)), None, column).cast(pa.string())
        column = pc.coalesce(integers, rest)
    elif pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        column = pc.replace_substring_regex(column.cast(pa.string()), r"\.0+($|[Z+-])", r"\1")
    elif column.type not in _TEXTS and not pa.types.is_fixed_size_binary(column.type):
        column = column.cast(pa.string())
    return column.view(pa.binary()) if column.type == pa.string() else column.cast(pa.binary())


def _integer_buffers(column: Any) -> tuple[Array, Array]:
    dtype = np.dtype(str(column.type))
    values = np.frombuffer(column.buffers()[1], dtype, len(column), dtype.itemsize * column.offset)
    offsets = np.empty(len(values) + 1, np.int32)
    text = recycled((len(values) * MAX_INTEGER_LENGTH,), np.uint8)
    if column.null_count:
        first_byte, first_bit = divmod(column.offset, 8)
        bitmap = np.frombuffer(column.buffers()[0], np.uint8)
        present = bitmap[first_byte : first_byte + len(values) // 8 + 2].copy()
    else:
        present, first_bit = np.full(len(values) // 8 + 1, 0xFF, np.uint8), 0
    spell_integers(values.astype(np.int64), present, first_bit, text, offsets)
    return offsets, text


def _buffers(column: Any) -> tuple[Array, Array]:
    if column.null_count:
        column = column.fill_null(b"")
    _, offsets, content = column.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    return bounds, np.frombuffer(content or b"", np.uint8)
