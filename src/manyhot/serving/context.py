"""Read the values that all rows of a request share once, and not for each row."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.selection import folded
from manyhot.errors import InputError
from manyhot.kernels.compiler.jit import kernel
from manyhot.options import as_names
from manyhot.serving.requests import RequestReader, Row, with_offsets

_Features = tuple[Array, Array, Array]
# A long history beside many rows would otherwise fill the memory.
_FEATURES_AT_ONCE = 1 << 18


class Division:
    """A model's columns, divided between a context and the rows, by the keys that each has.

    A column is read once if only the context gives it, unless it is crossed with one that is not.

    Attributes:
        copied_keys: the context's other keys that the model may read. They go into every row.
    """

    def __init__(
        self, schema: Schema, context_keys: Collection[object], row_keys: Collection[object]
    ) -> None:
        of_rows = {folded(str(key)) for key in row_keys}
        shared = {x for x in schema.names if x in context_keys and of_rows.isdisjoint(_keys_of(x))}
        while mixed := [x for x in schema.crosses if 0 < len(shared.intersection(x)) < len(x)]:
            shared = shared.difference(*mixed)
        own = set(schema.names) - shared
        wanted = {key for name in (*own, *as_names(schema.offset)) for key in _keys_of(name)}
        self.copied_keys = [key for key in context_keys if folded(str(key)) in wanted]
        # A sparse format's row may lack any column, so long as it has one.
        is_sparse = schema.layout.format != "table"
        self._blanks: dict[object, None] = dict.fromkeys(own if is_sparse and shared else ())
        self._schema = schema
        self._shared = _PartialReader(schema, shared)
        self._own = _PartialReader(schema, own)

    def read(self, context: Row, rows: Sequence[Row]) -> tuple[Batch, Iterator[Batch]]:
        """One row of the context's features, and the rows with the other features."""
        try:
            (shared,) = self._shared.read([context])
        except InputError as error:
            raise InputError(_in_the_context(str(error))) from None
        if copied := self._blanks | {key: context[key] for key in self.copied_keys}:
            rows = [{**copied, **row} for row in rows]
        return shared, iter(with_offsets(self._own.read(rows), self._schema, rows))


class _PartialReader:
    """Reads some of a model's columns, with their crosses, into the model's own fields."""

    def __init__(self, schema: Schema, names: Collection[str]) -> None:
        is_taken = [members[0] in names for members in schema.field_members]
        self._fields = np.flatnonzero(is_taken).astype(np.int32)
        columns = tuple(column for column in schema.columns if column.name in names)
        crosses = tuple(cross for cross in schema.crosses if cross[0] in names)
        part = replace(schema, columns=columns, crosses=crosses, offset=None)
        self._reader = RequestReader(part) if columns else None

    def read(self, rows: Sequence[Row]) -> Iterator[Batch]:
        if self._reader is None:
            yield empty_rows(len(rows))
            return
        for batch in self._reader.batches(rows):
            yield replace(batch, fields=self._fields.take(batch.fields))


def empty_rows(count: int) -> Batch:
    """Rows without a feature."""
    features = np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.float32)
    offsets = np.zeros(count + 1, np.int64)
    return Batch(offsets, *features, np.zeros(count, np.float32), np.ones(count))


def with_context(shared: Batch, own: Batch) -> Iterator[Batch]:
    """The `own` rows, each with the features of the `shared` one among its own."""
    step = max(_FEATURES_AT_ONCE // max(len(shared.ids), 1), 1)
    for start in range(0, len(own), step):
        rows = own.slice(start, start + step)
        offsets = rows.offsets + np.arange(len(rows) + 1) * len(shared.ids)
        fields, ids, values = (np.empty(offsets[-1], x.dtype) for x in _features(rows))
        _merge(_features(shared), rows.offsets, _features(rows), (fields, ids, values))
        yield replace(rows, offsets=offsets, fields=fields, ids=ids, values=values)


def _features(batch: Batch) -> _Features:
    return batch.fields, batch.ids, batch.values


def _keys_of(name: str) -> list[str]:
    """The folded keys that could give a column: its name, or a dict in which that would be."""
    parts = folded(name).split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _in_the_context(message: str) -> str:
    for place in ("row 1 of the request", "the request, record 1"):
        message = message.replace(place, "the context", 1)
    return message


@kernel
def _merge(shared: _Features, offsets: Array, own: _Features, out: _Features) -> None:
    """Keep each row's features in the order of their fields."""
    at = 0
    for row in range(len(offsets) - 1):
        next_shared, next_own, end = 0, offsets[row], offsets[row + 1]
        while next_shared < len(shared[0]) or next_own < end:
            has_shared = next_shared < len(shared[0])
            if has_shared and (next_own == end or shared[0][next_shared] < own[0][next_own]):
                source, place = shared, next_shared
                next_shared += 1
            else:
                source, place = own, next_own
                next_own += 1
            out[0][at] = source[0][place]
            out[1][at] = source[1][place]
            out[2][at] = source[2][place]
            at += 1
