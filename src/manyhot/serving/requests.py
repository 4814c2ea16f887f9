"""Turn a list of dicts into features."""

import mmap
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import cells_of, excerpt, number_room
from manyhot.data.features.encoder import CELLS_AT_ONCE, Encoder, feature_plan
from manyhot.data.features.labels import read_bases
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.python_rows import KNOWN_OBJECTS
from manyhot.data.kernels.requests import request_features
from manyhot.data.kernels.times import MAX_PARTS
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import find_columns
from manyhot.data.spelling.python import NoSpellingError, cell_text, nested_value, speller
from manyhot.errors import InputError

Row = Mapping[Any, Any]
_SOURCE = "the request"
_QUICK_CELLS, _QUICK_BYTES, _QUICK_FEATURES = 1 << 16, 1 << 20, 1 << 17
# A block fits the workspace even if its cells are long, or hold many values.
_CELLS_PER_BLOCK = _QUICK_CELLS // 8


class Workspace(threading.local):
    """Each thread's own arrays. They hold a request's features until that thread's next one."""

    def __init__(self, schema: Schema, rows: int) -> None:
        width = len(schema.columns)
        self.offsets = np.empty(rows + 1, np.int64)
        fields, ids, values = (_untouched(_QUICK_FEATURES, kind) for kind in ("i4", "i8", "f4"))
        self.features = fields, ids, values
        self._labels, self._weights = np.zeros(rows, np.float32), np.ones(rows)
        self.spare_rows = _untouched(_QUICK_FEATURES, "i8")
        text = _untouched(_QUICK_BYTES + PADDING, "u1")
        spans = _untouched(max(rows, 1) * width * 2, "i4").reshape(-1, width, 2)
        short = np.empty((3, max(CELLS_AT_ONCE // width, 1) * width), np.int64)
        times = time_work = None
        if count := sum(column.holds_times for column in schema.columns):
            times = np.empty((rows, count))
            time_work = np.zeros((MAX_PARTS, 3), "i8"), np.empty(rows), np.empty(rows, "i1")
        work = text, spans, number_room(), short, np.zeros(1, np.int64)
        # Interned keys are found by their address, if the request's are literals.
        self._objects: list[Any] = [*KNOWN_OBJECTS]
        for column in schema.columns:
            self._objects += sys.intern(column.name), speller(column)
        model = *feature_plan(schema), np.array([*map(id, self._objects)])
        self.arguments: tuple[Any, ...] = (
            *(model, work, times, time_work, np.empty((0, 0))),
            *(self.offsets, self.features),
        )

    def batch(self, rows: int) -> Batch:
        fields, ids, values = self.features
        offsets = self.offsets[: rows + 1]
        end = offsets.item(rows)
        labels, weights = self._labels[:rows], self._weights[:rows]
        return Batch(offsets, fields[:end], ids[:end], values[:end], labels, weights)


def _untouched(count: int, kind: str) -> Array:
    """Zeros that take memory only where they are written, and give it back when dropped.

    From the allocator, a server's heap would grow with each model that it takes.
    """
    memory = mmap.mmap(-1, count * np.dtype(kind).itemsize, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, kind)


class RequestReader:
    """Reads dicts into batches, and passes over keys that the model lacks. Threads may share it."""

    def __init__(self, schema: Schema) -> None:
        self._whole_schema = schema
        self._schema = replace(schema, offset=None)
        self._spellers = [*map(speller, schema.columns)]
        self._quick_rows = _QUICK_CELLS // len(schema.columns)
        self.workspace = Workspace(schema, self._quick_rows)

    def batches(self, rows: Sequence[Row]) -> Iterable[Batch]:
        """The rows' features, which hold only until this thread's next request."""
        if (batch := self.quick_batch(rows)) is not None:
            return [batch]
        return with_offsets(self.read(rows), self._whole_schema, rows)

    def quick_batch(self, rows: Sequence[Row]) -> Batch | None:
        """The only one of the `batches`, if the rows can be read quickly."""
        if not self.read_quickly(rows):
            return None
        (batch,) = with_offsets([self.workspace.batch(len(rows))], self._whole_schema, rows)
        return batch

    def read_quickly(self, rows: Sequence[Row]) -> bool:
        """Fill the workspace. Returns False where that takes `read`, which also words errors."""
        held = tuple(rows)
        fits = len(held) <= self._quick_rows
        return fits and request_features(id(held), len(held), *self.workspace.arguments)

    def read(self, rows: Sequence[Row]) -> Iterator[Batch]:
        """Any rows, in blocks. Like the workspace, these batches lack the rows' offsets."""
        step = max(_CELLS_PER_BLOCK // len(self._schema.names), 1)
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            if len(rows) > step and self.read_quickly(block):
                # The copy outlasts the next block.
                yield Batch.join([self.workspace.batch(len(block))])
            else:
                yield from self._read_slowly(block, start)

    def _read_slowly(self, rows: Sequence[Row], start: int) -> Iterable[Batch]:
        numbered = enumerate(rows, start + 1)
        texts = [text for number, row in numbered for text in self._texts(row, number)]
        cells = cells_of(texts, self._schema.names, _SOURCE)
        cells.records[:] += start
        return Encoder(self._schema).encode(cells)

    def _texts(self, row: Row, number: int) -> list[str]:
        source = f"row {number} of {_SOURCE}"
        if not isinstance(row, Mapping):
            raise InputError(f"{source} is a {type(row).__name__}, not a dict")
        names = self._schema.names
        given = {str(key): value for key, value in row.items()}
        for name in names:
            if "." in name and name not in given and _has_parent(given, name):
                given[name] = nested_value(given, name)
        keys, values = [*given], [*given.values()]
        # A line of sparse text has only some of the columns, and so may a request for its model.
        present = {*keys} & {*names} if self._schema.layout.format != "table" else ()
        places = find_columns([*present] or self._schema.layout.needed(names, keys), keys, source)
        texts = []
        for name, spell in zip(names, self._spellers, strict=True):
            try:
                texts.append(spell(values[places[name]]) if name in places else "")
            except NoSpellingError as error:
                raise InputError(f"{source}: {excerpt(name)} holds {error}") from None
        return texts


def with_offsets(batches: Iterable[Batch], schema: Schema, rows: Sequence[Row]) -> Iterable[Batch]:
    """The batches of these `rows`, with their offsets if the model takes any."""
    return batches if schema.offset is None else _with_offsets(batches, schema, schema.offset, rows)


def _with_offsets(
    batches: Iterable[Batch], schema: Schema, name: str, rows: Sequence[Row]
) -> Iterator[Batch]:
    start = 0
    for batch in batches:
        numbered = enumerate(rows[start : start + len(batch)], start + 1)
        texts = [_offset_text(row, number, name, schema) for number, row in numbered]
        cells = cells_of(texts, [name], _SOURCE)
        cells.records[:] += start
        start += len(batch)
        yield replace(batch, bases=read_bases(cells, schema))


def _offset_text(row: Row, number: int, name: str, schema: Schema) -> str:
    source = f"row {number} of {_SOURCE}"
    if name in row:
        value = row[name]
    elif schema.layout.format == "vw":
        value = None
    else:
        value = [*row.values()][find_columns([name], [*map(str, row)], source)[name]]
    try:
        return cell_text(value)
    except NoSpellingError as error:
        raise InputError(f"{source}: {excerpt(name)} holds {error}") from None


def _has_parent(row: Mapping[str, Any], name: str) -> bool:
    """Whether the row has the dict, or the None, in which a name such as `user.age` would be."""
    parents = (value for key, value in row.items() if name.startswith(f"{key}."))
    return any(isinstance(value, Mapping) or _is_empty(value) for value in parents)


def _is_empty(value: Any) -> bool:
    try:
        return cell_text(value) == ""
    except NoSpellingError:
        return False
