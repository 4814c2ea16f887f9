"""Turn Arrow columns into the cells that a CSV of the same table would hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.cells import Cells, excerpt
from manyhot.data.kernels.columns import MAX_INTEGER_LENGTH, spell_integers, write_spans
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import Layout, Selection
from manyhot.data.spelling import version_1_arrow
from manyhot.data.spelling.arrow import (
    EXTENSION_NAME,
    column_text,
    form_of,
    innermost_type,
    is_interval,
)
from manyhot.data.spelling.python import NoSpellingError
from manyhot.errors import InputError

_CELLS_PER_BLOCK = 1 << 18
_CELLS_PER_LIST = 64
_MAX_BLOCK_ROWS = 1 << 14
_MAX_BLOCK_BYTES = 2**31 - 1 - PADDING


@dataclass(frozen=True)
class _Leaf:
    """A column as a model sees it: a stored one, or a field of a stored struct.

    Attributes:
        path: the field's place in each struct that holds it.
    """

    name: str
    field: Any
    stored: str
    path: tuple[int, ...] = ()

    @property
    def form(self) -> str | None:
        return None if is_interval(self.field) else form_of(self.field.type)

    def taken_from(self, block: Any) -> Any:
        column = block[self.stored]
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return pc.struct_field(column, list(self.path)) if self.path else column


class ArrowColumns:
    """The columns that a selection wants of an Arrow schema. A struct's fields are columns too.

    Attributes:
        stored: the names of the schema's own columns that a block must have.
        block_rows: how many rows make a block.
    """

    def __init__(
        self, schema: Any, selection: Selection, source: str, *, header: bool = True
    ) -> None:
        leaves = [leaf for x in schema for leaf in _leaves(_Leaf(x.name, x, x.name), selection)]
        layout = Layout("table", tuple(leaf.name for leaf in leaves), header)
        places = selection.locate(layout, source)
        self._leaves = {name: leaves[place] for name, place in places.items()}
        self._source = source
        self._of_version_1 = selection.of_version_1
        self.stored = list(dict.fromkeys(leaf.stored for leaf in self._leaves.values()))
        self._forms = {name: leaf.form for name, leaf in self._leaves.items() if leaf.form}
        width = len(self._leaves) + _CELLS_PER_LIST * len(self._forms)
        self.block_rows = min(max(_CELLS_PER_BLOCK // max(width, 1), 1), _MAX_BLOCK_ROWS)
        types = {name: innermost_type(leaf.field.type) for name, leaf in self._leaves.items()}
        self._zones = {name: x.tz for name, x in types.items() if getattr(x, "tz", None)}
        self._float_bits = {n: x.bit_width for n, x in types.items() if pa.types.is_floating(x)}

    def cells(self, block: Any, *, first_record: int, share_read: float) -> Cells:
        """`block` is a table or a record batch."""
        columns = {name: self._spelled(name, block) for name in self._leaves}
        cells = arrow_cells(columns, self._source, first_record=first_record, share_read=share_read)
        return replace(cells, forms=self._forms, zones=self._zones, float_bits=self._float_bits)

    def _spelled(self, name: str, block: Any) -> Any:
        leaf = self._leaves[name]
        column = leaf.taken_from(block)
        try:
            if name in self._of_version_1:
                return column if _is_quick(column) else version_1_arrow.column_text(column)
            if _is_quick(column) and EXTENSION_NAME not in (leaf.field.metadata or ()):
                return column
            return column_text(column, leaf.field.metadata)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowTypeError):
            raise unreadable(
                self._source, name, f"the type {column.type}, which cannot be read"
            ) from None
        except NoSpellingError as error:
            raise unreadable(self._source, name, str(error)) from None


def unreadable(source: str, name: str, what: str) -> InputError:
    return InputError(f"{source}: column {excerpt(name)} holds {what}; leave it out with --ignore")


def _leaves(column: _Leaf, selection: Selection) -> Iterator[_Leaf]:
    kind = column.field.type
    if not pa.types.is_struct(kind) or is_interval(column.field):
        yield column
        return
    if selection.is_whole(column.name):
        yield column
        if not selection.keys_below(column.name):
            return
    for place, field in enumerate(kind):
        inner = _Leaf(f"{column.name}.{field.name}", field, column.stored, (*column.path, place))
        yield from _leaves(inner, selection)


def _is_quick(column: Any) -> bool:
    """Whether it holds integers that the kernel spells."""
    return bool(pa.types.is_integer(column.type) and column.type != pa.uint64())


def arrow_cells(
    columns: dict[str, Any], source: str, *, first_record: int, share_read: float
) -> Cells:
    """`columns` are Arrow arrays of one length, of integers or of text that is spelled already."""
    pieces, size, rows = [], 0, len(next(iter(columns.values())))
    edges = recycled((len(columns), rows + 1), np.int32)
    shifts = np.empty(len(columns), np.int64)
    for place, (name, column) in enumerate(columns.items()):
        is_quick = _is_quick(column)
        offsets, content = _integer_buffers(column) if is_quick else _buffers(column)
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
    return Cells(text, spans, places, records, source, COMMA_UNKNOWN, share_read, forms={})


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
    column = column.cast(pa.binary())
    if column.null_count:
        column = column.fill_null(b"")
    _, offsets, content = column.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    return bounds, np.frombuffer(content or b"", np.uint8)
