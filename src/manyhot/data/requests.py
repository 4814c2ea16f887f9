"""Turn a list of dicts into features, with as little Python as can be for each value."""

import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime
from typing import Any

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.cells import LIST_SEPARATOR, cells_of, excerpt, number_room
from manyhot.data.encoder import CELLS_AT_ONCE, Encoder, feature_plan
from manyhot.data.schema import Schema
from manyhot.data.selection import find_columns
from manyhot.data.times import ORDERS
from manyhot.errors import InputError
from manyhot.kernels.cpu.requests import request_features
from manyhot.kernels.cpu.text_times import MAX_PARTS
from manyhot.kernels.cpu.text_words import PADDING

Row = Mapping[Any, Any]
_SOURCE = "the request"
_QUICK_CELLS, _QUICK_BYTES, _QUICK_FEATURES = 1 << 16, 1 << 20, 1 << 17
_CELLS_PER_BLOCK = 1 << 18


class Workspace(threading.local):
    """Each thread's own arrays. They hold a request's features until that thread's next one."""

    def __init__(self, schema: Schema, rows: int) -> None:
        width = len(schema.columns)
        self.offsets = np.empty(rows + 1, np.int64)
        fields, ids, values = (np.empty(_QUICK_FEATURES, kind) for kind in ("i4", "i8", "f4"))
        self.features = fields, ids, values
        self.spare_rows = np.empty(_QUICK_FEATURES, np.int64)
        text, spans = np.zeros(_QUICK_BYTES + PADDING, "u1"), np.empty((rows, width, 2), "i4")
        short = np.empty((3, max(CELLS_AT_ONCE // width, 1) * width), np.int64)
        times = time_work = None
        if count := sum(column.role == "time" for column in schema.columns):
            orders = np.array([ORDERS[column.date_order] for column in schema.columns])
            times = np.empty((rows, count))
            time_work = orders, np.zeros((MAX_PARTS, 3), "i8"), np.empty(rows), np.empty(rows, "i1")
        work = text, spans, number_room(), short
        self.arguments: tuple[Any, ...] = (
            *(feature_plan(schema), work, times, time_work, np.empty((0, 0))),
            *(self.offsets, self.features),
        )

    def batch(self, rows: int) -> Batch:
        fields, ids, values = (array[: self.offsets[rows]] for array in self.features)
        targets = np.zeros(rows, np.float32), np.ones(rows)
        return Batch(self.offsets[: rows + 1], fields, ids, values, *targets)


class RequestReader:
    """Keys that the model does not use are passed over. Threads may share it."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        names = schema.names
        pick = operator.itemgetter(*names)
        self._pick: Callable[[Row], Any] = pick if len(names) > 1 else lambda row: [pick(row)]
        self._lists = [place for place, c in enumerate(schema.columns) if c.separator is not None]
        if self._lists:
            self._pick_plain, self._pick = self._pick, self._pick_with_lists
        self._quick_rows = _QUICK_CELLS // len(names)
        self.workspace = Workspace(schema, self._quick_rows)

    def read_quickly(self, rows: Sequence[Row]) -> bool:
        """Fill the workspace. Returns False where that takes `read`, which also words errors."""
        pick, spellings = self._pick, _SPELLINGS
        try:
            cells = [
                value if type(value) is str else spellings[type(value)](value)
                for row in rows
                for value in pick(row)
            ]
            cells.append("")
            joined = "\0".join(cells).encode()
        except (LookupError, TypeError, ValueError):
            return False
        fits = len(joined) <= _QUICK_BYTES and len(rows) <= self._quick_rows
        return fits and request_features(joined, len(rows), *self.workspace.arguments)

    def read(self, rows: Sequence[Row]) -> Iterator[Batch]:
        encoder, names = Encoder(self._schema, labelled=False), self._schema.names
        step = max(_CELLS_PER_BLOCK // len(names), 1)
        for start in range(0, len(rows), step):
            numbered = enumerate(rows[start : start + step], start + 1)
            texts = [cell_text(value) for n, row in numbered for value in self._values(row, n)]
            cells = cells_of(texts, names, _SOURCE)
            cells.records[:] += start
            yield from encoder.encode(cells)

    def _pick_with_lists(self, row: Row) -> list[Any]:
        values = [*self._pick_plain(row)]
        for place in self._lists:
            values[place] = cell_text(values[place])
        return values

    def _values(self, row: Row, number: int) -> Sequence[Any]:
        if not isinstance(row, Mapping):
            raise InputError(f"row {number} of {_SOURCE} is a {type(row).__name__}, not a dict")
        names, keys, values = self._schema.names, [*map(str, row)], [*row.values()]
        # A line of sparse text has only some of the columns, and so may a request for its model.
        present = {*keys} & {*names} if self._schema.layout.format != "table" else ()
        source = f"row {number} of {_SOURCE}"
        places = find_columns([*present] or names, keys, source)
        picked = [values[places[name]] if name in places else None for name in names]
        for column, value in zip(self._schema.columns, picked, strict=True):
            many = column.separator is not None or column.role == "weighted"
            if isinstance(value, _COLLECTIONS) and not many:
                name = excerpt(column.name)
                raise InputError(f"{source}: {name} holds many values, but the model reads one")
        return picked


def cell_text(value: Any) -> str:
    """The value as a CSV file would hold it."""
    if isinstance(value, float | np.floating):
        return _float_text(value)
    if isinstance(value, Mapping):
        return " ".join(f"{name}:{amount}" for name, amount in value.items())
    if isinstance(value, _COLLECTIONS):
        return LIST_SEPARATOR.join(map(cell_text, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return str.__str__(value)
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)


def _float_text(value: Any) -> str:
    if value.is_integer() and abs(value) < 2.0**63:
        return str(int(value))
    return str(value) if value == value else ""


_COLLECTIONS = (list, tuple, set, np.ndarray, Mapping)
_SPELLINGS: dict[type, Callable[[Any], str]] = {
    **dict.fromkeys((int, bool, np.int32, np.int64, np.uint64, np.str_, datetime, date), str),
    **dict.fromkeys((float, np.float32, np.float64), _float_text),
    type(None): {None: ""}.__getitem__,
}
