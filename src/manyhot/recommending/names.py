"""Number the users or items of a log, and keep their spellings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import cells_of
from manyhot.data.spelling.python import cell_text, holds_many
from manyhot.errors import InputError

UNKNOWN = -1
_SPACE = ord(" ")


def starts_of(lengths: Array) -> Array:
    """Where each of these runs starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def runs(firsts: Array, ends: Array) -> tuple[Array, Array]:
    """The places from each first to its end, one run after another, and the runs' `starts_of`."""
    lengths = ends - firsts
    starts = starts_of(lengths)
    return np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1]), starts


def _spelled(value: Any) -> str:
    if type(value) is str:
        return value
    if holds_many(value):
        raise InputError(f"a user or an item is a single value, not a {type(value).__name__}")
    return cell_text(value)


@dataclass(frozen=True)
class Names:
    """Name i has the ID `ids[i]`, and its text runs from `starts[i]` to `starts[i + 1]`."""

    ids: Array  # int64
    starts: Array  # int64
    text: Array  # uint8

    def __len__(self) -> int:
        return len(self.ids)

    @staticmethod
    def empty() -> "Names":
        return Names(np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0, np.uint8))

    @staticmethod
    def of_cells(ids: Array, text: Array, spans: Array) -> "Names":
        """The names in some cells, without the spaces around them, which their IDs lack too."""
        firsts, ends = spans.T.astype(np.int64)
        while (is_space := (text[firsts] == _SPACE) & (firsts < ends)).any():
            firsts += is_space
        while (is_space := (text[ends - 1] == _SPACE) & (firsts < ends)).any():
            ends -= is_space
        places, starts = runs(firsts, ends)
        return Names(ids, starts, text[places])

    @staticmethod
    def join(pieces: Sequence["Names"]) -> "Names":
        lengths = np.concatenate([np.diff(piece.starts) for piece in pieces])
        ids = np.concatenate([piece.ids for piece in pieces])
        return Names(ids, starts_of(lengths), np.concatenate([piece.text for piece in pieces]))

    def take(self, numbers: Array) -> "Names":
        places, starts = runs(self.starts[numbers], self.starts[1:][numbers])
        return Names(self.ids[numbers], starts, self.text[places])

    def spelled(self, numbers: Array) -> list[str]:
        text = self.text.data
        spans = zip(self.starts[numbers].tolist(), self.starts[1:][numbers].tolist(), strict=True)
        return [str(text[first:end], "utf-8", "replace") for first, end in spans]

    def find(self, ids: Array) -> Array:
        """The number of each ID, or UNKNOWN."""
        if not len(self):
            return np.full(len(ids), UNKNOWN)
        ordered, numbers = self._by_id
        places = np.minimum(ordered.searchsorted(ids), len(self) - 1)
        return np.where(ordered[places] == ids, numbers[places], UNKNOWN)

    def find_values(self, values: Iterable[Any]) -> Array:
        """`find` for Python's values, each spelled as a file would hold it."""
        if not (texts := [*map(_spelled, values)]):
            return np.empty(0, np.int64)
        return self.find(cells_of(texts, [""], "").plain_ids(""))

    @cached_property
    def _by_id(self) -> tuple[Array, Array]:
        numbers = np.argsort(self.ids)
        return self.ids[numbers], numbers


class Numbering:
    """Gives names the numbers 0, 1, 2 and so on as they come, after those that are `known`."""

    def __init__(self, known: Names) -> None:
        from manyhot.table.cpu.table import Table  # Serving does without it.

        self._table = Table({"weight": 1})
        self._pieces = [known]
        self._insert(known.ids)

    def number(self, text: Array, ids: Array, spans: Array) -> Array:
        """The numbers of some cells. A new name is spelled as in the first that holds it."""
        known = len(self._table)
        numbers = self._insert(ids)
        highest = np.maximum.accumulate(numbers)
        firsts = highest.searchsorted(np.arange(known, len(self._table)))
        self._pieces.append(Names.of_cells(ids[firsts], text, spans[firsts]))
        return numbers.astype(np.uint32)

    def names(self) -> Names:
        return Names.join(self._pieces)

    def _insert(self, ids: Array) -> Array:
        return self._table.insert(np.zeros(len(ids), np.int32), np.require(ids, requirements="W"))
