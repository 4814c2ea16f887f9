"""The keys that the lines of a JSON file have shown, and the columns that they stand for."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import text_ids
from manyhot.data.kernels.json_lines import EMPTY_SO_FAR, MAX_DEPTH, PASSED_OVER, RECORD
from manyhot.data.kernels.lines import name_table
from manyhot.data.selection import Selection, folded
from manyhot.data.spelling.python import record_keys
from manyhot.kernels.cpu.hashing import combine

# A key, after those of the objects that it is in.
Path = tuple[str, ...]
_COLUMN = 0


class JsonKeys:
    """The keys of one file. An inner object is a record of columns, or else one column's map."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._is_new_model = selection.layout is None
        self._kinds: dict[Path, int] = {}
        self._ids: dict[Path, int] = {}
        self._names: dict[Path, str] = {}

    @property
    def names(self) -> list[str]:
        """Those of the columns, in the order in which they first showed."""
        paths = (path for path, kind in self._kinds.items() if kind != RECORD)
        return [*dict.fromkeys(self._names[path] for path in paths)]

    def learn(self, lines: Sequence[bytes]) -> None:
        """Take in the keys of the first line. The next ones tell a record from a map."""
        first = _parsed(lines[0])
        rows = functools.cache(lambda: [*map(_parsed, lines)])
        pending: list[tuple[Path, Any]] = [
            ((key,), value) for key, value in reversed(first.items())
        ]
        while pending:
            path, value = pending.pop()
            if self._kinds.get(path, EMPTY_SO_FAR) == EMPTY_SO_FAR:
                if isinstance(value, dict) and value and len(path) < MAX_DEPTH:
                    kind = RECORD if self._is_record(path, rows) else _COLUMN
                else:
                    kind = EMPTY_SO_FAR if value is None or value == {} else _COLUMN
                self._add(path, kind)
            if self._kinds[path] == RECORD and isinstance(value, dict):
                pending += [((*path, key), inner) for key, inner in reversed(value.items())]

    def expect(self, name: str) -> None:
        """Add a column that no line has shown. It may come under its name, or within records."""
        self._add((name,), _COLUMN)
        path = tuple(name.split("."))
        parents = [path[:depth] for depth in range(1, len(path))]
        if len(path) <= MAX_DEPTH and all(self._kinds.get(x) != _COLUMN for x in parents):
            for parent in parents:
                self._add(parent, RECORD)
            self._add(path, _COLUMN)

    def is_within_empty(self, name: str) -> bool:
        """Whether a column is a key of a record that has only been null."""
        empty = (path for path, kind in self._kinds.items() if kind == EMPTY_SO_FAR)
        return "." in name and any(name.startswith(f"{self._names[path]}.") for path in empty)

    def table(self, places: Mapping[str, int]) -> Array:
        """The kernel's table, for reading the columns that have `places`."""
        columns = []
        for path, kind in self._kinds.items():
            unread = PASSED_OVER if kind == _COLUMN else kind
            columns.append(RECORD if kind == RECORD else places.get(self._names[path], unread))
        return name_table([*self._ids.values()], columns)

    def _add(self, path: Path, kind: int) -> None:
        # Escapes can spell half a character, which is no text.
        written = [key.encode(errors="surrogatepass") for key in path]
        self._kinds[path] = kind
        self._names[path] = b".".join(written).decode(errors="replace")
        id_ = text_ids([written[-1].decode(errors="surrogateescape")])[0]
        if len(path) > 1:
            with np.errstate(over="ignore"):
                parent = np.int64(self._ids[path[:-1]]).view(np.uint64)
                id_ = combine(parent, id_.view(np.uint64)).view(np.int64)
        self._ids[path] = int(id_)

    def _is_record(self, path: Path, rows: Callable[[], Iterable[Any]]) -> bool:
        selection, name = self._selection, ".".join(path)
        named = [*selection.names, *selection.ignored, *selection.whole, *selection.chosen]
        if any(folded(other).startswith(f"{folded(name)}.") for other in named):
            return True
        if selection.is_whole(name) or not self._is_new_model:
            return False
        return record_keys([*_objects_at(path, rows())]) is not None


def _objects_at(path: Path, rows: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
    for value in rows:
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, dict):
            yield value


def _parsed(line: bytes) -> dict[str, Any]:
    """A line's object. What is wrong with one is told when it is split."""
    try:
        found = json.loads(line.decode(), strict=False, parse_int=float, parse_constant=_constant)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _constant(word: str) -> float | None:
    return None if word == "NaN" else float(word)
