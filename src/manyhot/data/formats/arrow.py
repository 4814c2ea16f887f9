"""Turn Arrow columns into the cells that a CSV of the same table would hold."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.cells import Cells, excerpt
from manyhot.data.features.rules import Rule
from manyhot.data.formats.chunks import Chunk
from manyhot.data.formats.source import Content
from manyhot.data.kernels.columns import CODES, COLUMN, INTEGERS, TEXTS, lay_out, write_most_bytes
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import Layout, Selection
from manyhot.data.spelling.arrow import (
    EXTENSION_NAME,
    column_text,
    form_of,
    innermost_type,
    is_interval,
    raw_column_text,
)
from manyhot.data.spelling.python import NoSpellingError
from manyhot.errors import InputError

_CELLS_PER_BLOCK = 1 << 18
_CELLS_PER_LIST = 64
_MAX_BLOCK_ROWS = 1 << 14
_MAX_BLOCK_BYTES = 2**31 - 1 - PADDING
_INT32, _INT64, _UINT64 = pa.int32(), pa.int64(), pa.uint64()
_BINARY, _STRING = pa.binary(), pa.string()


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
        self,
        schema: Any,
        selection: Selection,
        source: str,
        *,
        header: bool = True,
        int96: Collection[str] = (),
    ) -> None:
        """`int96` names the times of that Parquet type, which Arrow hands over with no zone."""
        leaves = [leaf for x in schema for leaf in _leaves(_Leaf(x.name, x, x.name), selection)]
        layout = Layout("table", tuple(leaf.name for leaf in leaves), header)
        places = selection.locate(layout, source)
        self._leaves = {name: leaves[place] for name, place in places.items()}
        self._places = {name: place for place, name in enumerate(places)}
        self._source = source
        self._raw = {x for x in places if Rule.CSV_SPELLING not in selection.rules_of(x)}
        self._in_utc = {
            name
            for name, leaf in self._leaves.items()
            if leaf.name in int96 and Rule.INT96_IN_UTC in selection.rules_of(name)
        }
        self.stored = list(dict.fromkeys(leaf.stored for leaf in self._leaves.values()))
        self._forms = {name: leaf.form for name, leaf in self._leaves.items() if leaf.form}
        width = len(self._leaves) + _CELLS_PER_LIST * len(self._forms)
        self.block_rows = min(max(_CELLS_PER_BLOCK // max(width, 1), 1), _MAX_BLOCK_ROWS)
        types = {name: innermost_type(leaf.field.type) for name, leaf in self._leaves.items()}
        self._zones = {name: x.tz for name, x in types.items() if getattr(x, "tz", None)}
        self._zones = dict.fromkeys(self._in_utc, "UTC") | self._zones
        self._float_bits = {n: x.bit_width for n, x in types.items() if pa.types.is_floating(x)}

    def cells(self, block: Any, *, first_record: int, share_read: float) -> Cells:
        """`block` is a table or a record batch."""
        return self._cutter(block)(0, len(block), first_record, share_read)

    def chunks(
        self, batch: Any, done: int, shares: tuple[float, float], *, is_dealt: bool = False
    ) -> Iterator[Chunk]:
        """The blocks of a table or record batch from a file.

        `done` rows of the source come before it, and `shares` of it are read before and after.
        """
        cut = self._cutter(batch)

        def split(start: int) -> list[Cells]:
            rows = min(self.block_rows, len(batch) - start)
            share = shares[0] + (shares[1] - shares[0]) * (start + rows) / len(batch)
            with naming_damage(self._source):
                return [cut(start, rows, done + start + 1, share)]

        for start in range(0, len(batch), self.block_rows):
            yield Chunk(partial(split, start), is_dealt)

    def _cutter(self, batch: Any) -> Callable[[int, int, int, float], Cells]:
        """A maker of cells, from a first row, a count of rows, a first record and a share read.

        Columns that need no spelling are looked at here, once for all the blocks of the batch.
        """
        described, alive, others = np.zeros(len(self._leaves), COLUMN), [], {}
        for place, (name, leaf) in enumerate(self._leaves.items()):
            column = leaf.taken_from(batch)
            if _is_integer(column.type) or column.type == _STRING or self._is_coded(column):
                described[place], arrays = _described(self._spelled(name, column))
                alive.append(arrays)
            else:
                others[place] = name, column

        def cut(start: int, rows: int, first_record: int, share_read: float) -> Cells:
            own, own_alive = described.copy(), alive.copy()
            own["first"] += start
            for place, (name, column) in others.items():
                own[place], arrays = _described(self._spelled(name, column.slice(start, rows)))
                own_alive.append(arrays)
            cells = _laid_out(own, rows, self._places, self._source, first_record, share_read)
            return replace(cells, forms=self._forms, zones=self._zones, float_bits=self._float_bits)

        return cut

    def _is_coded(self, column: Any) -> bool:
        """Whether it has a dictionary that is less work to spell than a block's rows."""
        is_dictionary = isinstance(column, pa.DictionaryArray)
        return is_dictionary and 0 < len(column.dictionary) <= min(len(column), self.block_rows)

    def _spelled(self, name: str, column: Any) -> Any:
        leaf = self._leaves[name]
        try:
            if name in self._in_utc:
                column = column.cast(pa.timestamp(column.type.unit, self._zones[name]))
            if name in self._raw:
                return column if _is_integer(column.type) else raw_column_text(column)
            if _is_integer(column.type) and EXTENSION_NAME not in (leaf.field.metadata or ()):
                return column
            if self._is_coded(column):
                entries = column_text(column.dictionary, leaf.field.metadata)
                return pa.DictionaryArray.from_arrays(column.indices, entries, safe=False)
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


def _is_integer(kind: Any) -> bool:
    """Whether it is of integers that the kernel spells."""
    return bool(pa.types.is_integer(kind) and kind != _UINT64)


def arrow_cells(
    columns: dict[str, Any], source: str, *, first_record: int, share_read: float
) -> Cells:
    """`columns` are Arrow arrays of one length, of integers or of text that is spelled already."""
    described = [*map(_described, columns.values())]
    rows, places = len(next(iter(columns.values()))), {x: at for at, x in enumerate(columns)}
    table = np.array([description for description, _ in described], COLUMN)
    return _laid_out(table, rows, places, source, first_record, share_read)


def _laid_out(
    columns: Array, rows: int, places: dict[str, int], source: str, first_record: int, share: float
) -> Cells:
    sizes = np.empty(len(columns), np.int64)
    write_most_bytes(columns, rows, sizes)
    if (size := int(sizes.sum())) > _MAX_BLOCK_BYTES:
        name = [*places][sizes.argmax()]
        raise InputError(f"{source}: column {excerpt(name)} has cells too long to read")
    text = recycled((size + PADDING,), np.uint8)
    spans = recycled((rows, len(columns), 2), np.int32)
    if not lay_out(columns, text, spans):
        raise InputError(f"{source} is damaged: a column has a code that its dictionary lacks")
    records = np.arange(first_record, first_record + rows)
    return Cells(text, spans, places, records, source, COMMA_UNKNOWN, share, forms={})


def _described(column: Any) -> tuple[tuple[int, ...], Any]:
    """A column as `lay_out` takes it, and the arrays that this points into."""
    texts = None
    if isinstance(column, pa.DictionaryArray):
        kind, texts, column = CODES, column.dictionary, _as(column.indices, _INT32)
        texts = _as(texts.fill_null(b"") if texts.null_count else texts, _BINARY)
    elif _is_integer(column.type):
        kind, column = INTEGERS, _as(column, _INT64)
    else:
        kind, texts = TEXTS, (column := _as(column, _BINARY))
    present, values = (_address(buffer) for buffer in column.buffers()[:2])
    start = kind, present, column.offset, values
    if texts is None:
        return (*start, 0, 0, 0, 0), column
    offsets, text = map(_address, texts.buffers()[1:])
    if kind == CODES:
        offsets += _INT32.byte_width * texts.offset
    return (*start, offsets, text, len(texts), 0), (column, texts)


def _as(column: Any, kind: Any) -> Any:
    return column if column.type == kind else column.cast(kind)


def _address(buffer: Any) -> int:
    return 0 if buffer is None else int(buffer.address)


@contextlib.contextmanager
def random_access(content: Content) -> Iterator[Any]:
    """The file itself or else a nameless copy, for a format that keeps its index at the end."""
    if content.is_plain:
        with content.source.open_for_arrow() as file:
            yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(content.stream, copy)
        copy.seek(0)
        yield copy


@contextlib.contextmanager
def naming_damage(source: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{source} is truncated or damaged: {error}") from None
