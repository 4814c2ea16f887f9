"""A log of positives, as the history of each user."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.hashing import GOLDEN, mix
from manyhot.recommending.names import UNKNOWN, Names, runs, starts_of

_HALF = np.uint64(32)


def stable_order(keys: Array) -> Array:
    """A stable `argsort` of numbers below 2**32. Sorting values is several times as quick."""
    packed = keys.astype(np.uint64) << _HALF
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    return packed.astype(np.uint32)


@dataclass(frozen=True)
class Histories:
    """History h has the rows from `starts[h]` up to `starts[h + 1]`, oldest first.

    Rows of one time are a basket. A row whose time is NaN is a basket of its own.
    """

    starts: Array  # int64
    items: Array  # uint32
    times: Array  # float64

    def __len__(self) -> int:
        return len(self.starts) - 1

    @staticmethod
    def of_one(items: Array) -> "Histories":
        times = np.full(len(items), np.nan)
        return Histories(np.array([0, len(items)]), items.astype(np.uint32), times)

    @staticmethod
    def of_rows(count: int, owners: Array, items: Array, times: Array) -> "Histories":
        """Each history's rows stay in the order that they have here."""
        order = stable_order(owners)
        starts = starts_of(np.bincount(owners, minlength=count))
        return Histories(starts, items[order].astype(np.uint32, copy=False), times[order])

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    def owners(self) -> Array:
        """The history that each row belongs to."""
        return np.repeat(np.arange(len(self), dtype=np.uint32), self.lengths)

    def pair_keys(self) -> Array:
        """A number for each row, which only rows of the same history and item share."""
        keys: Array = self.owners().astype(np.int64) << 32 | self.items
        return keys

    def holds(self, keys: Array) -> Array:
        """Whether each is among its `pair_keys`."""
        own = np.append(np.sort(self.pair_keys()), np.iinfo(np.int64).max)
        is_held: Array = own[own.searchsorted(keys)] == keys
        return is_held

    def latest(self, most: int) -> "Histories":
        if self.lengths.max(initial=0) <= most:
            return self
        rows, starts = runs(np.maximum(self.starts[:-1], self.starts[1:] - most), self.starts[1:])
        return Histories(starts, self.items[rows], self.times[rows])

    def take(self, numbers: Array) -> "Histories":
        """The histories with these numbers. UNKNOWN gives an empty one."""
        is_known = numbers != UNKNOWN
        rows, starts = runs(self.starts[numbers] * is_known, self.starts[numbers + 1] * is_known)
        return Histories(starts, self.items[rows], self.times[rows])

    def where(self, is_kept: Array) -> "Histories":
        """The same histories, with only some of their rows."""
        return Histories(starts_of(is_kept)[self.starts], self.items[is_kept], self.times[is_kept])

    def followed_by(self, later: "Histories") -> "Histories":
        owners = np.concatenate([self.owners(), later.owners()])
        items = np.concatenate([self.items, later.items])
        return Histories.of_rows(len(self), owners, items, np.append(self.times, later.times))

    def distinct(self) -> "Histories":
        """The same histories, with only the last row of each item."""
        order = stable_order(self.items)
        items, owners = self.items[order], self.owners()[order]
        is_last = np.ones(len(order), bool)
        is_last[order[:-1]] = (items[1:] != items[:-1]) | (owners[1:] != owners[:-1])
        return self if is_last.all() else self.where(is_last)


@dataclass(frozen=True)
class Interactions:
    """A log's rows as they were read. Without a clock, a row's time is its place among them."""

    user_names: Names
    item_names: Names
    users: Array  # uint32
    items: Array  # uint32
    times: Array  # float64

    def __len__(self) -> int:
        return len(self.times)

    @staticmethod
    def empty() -> "Interactions":
        numbers = np.empty(0, np.uint32)
        return Interactions(Names.empty(), Names.empty(), numbers, numbers, np.empty(0))

    def take(self, rows: Array) -> "Interactions":
        arrays = self.users[rows], self.items[rows], self.times[rows]
        return Interactions(self.user_names, self.item_names, *arrays)

    def histories(self, item_numbers: Array) -> Histories:
        """One for each user, of the items that have a number other than UNKNOWN."""
        rows = self.take(np.flatnonzero(item_numbers[self.items] != UNKNOWN))
        items = item_numbers[rows.items]
        return Histories.of_rows(len(self.user_names), rows.users, items, rows.times)


@dataclass(frozen=True)
class Positives:
    """All that a model has read. Items are numbered from the one with the most users."""

    users: Names
    items: Names
    histories: Histories

    def rows(self) -> Interactions:
        histories = self.histories
        return Interactions(
            self.users, self.items, histories.owners(), histories.items, histories.times
        )


def in_order(rows: Interactions, *, has_clock: bool) -> Interactions:
    """The rows by the clock, and then by a hash. So the order of the file never counts."""
    ids = rows.user_names.ids.view(np.uint64)[rows.users] * GOLDEN
    ids ^= rows.item_names.ids.view(np.uint64)[rows.items]
    order = stable_order(np.asarray(mix(ids)) >> _HALF)  # type: ignore[arg-type]
    del ids
    if has_clock:
        ranks = np.unique(rows.times, return_inverse=True)[1]
        order = order[stable_order(ranks[order])]
    return rows.take(order)


def arrange(rows: Interactions, *, has_clock: bool, most_rows: int | None) -> Positives:
    """The latest `most_rows`, with users and items numbered alike whatever the rows' order."""
    rows = in_order(rows, has_clock=has_clock)
    if most_rows and len(rows) > most_rows:
        rows = rows.take(np.sort(np.argsort(rows.times, kind="stable")[-most_rows:]))
    has_rows = np.bincount(rows.users, minlength=len(rows.user_names)) > 0
    users, user_numbers = _renumbered(rows.user_names, has_rows.astype(int))
    histories = Histories.of_rows(len(users), user_numbers[rows.users], rows.items, rows.times)
    counts = np.bincount(histories.distinct().items, minlength=len(rows.item_names))
    items, item_numbers = _renumbered(rows.item_names, counts)
    renumbered = Histories(histories.starts, item_numbers[histories.items], histories.times)
    return Positives(users, items, renumbered)


def _renumbered(names: Names, counts: Array) -> tuple[Names, Array]:
    """The names that have a count, from the highest, and the new number of each old one."""
    by_id = np.argsort(names.ids)
    order = by_id[stable_order(counts.max() - counts[by_id])][: np.count_nonzero(counts)]
    numbers = np.zeros(len(names), np.uint32)
    numbers[order] = np.arange(len(order))
    return names.take(order), numbers


def blocks_of(count: int, size: int) -> Sequence[slice]:
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]
