"""Each item's nearest items: those that share its users, and those that come soon after it."""

from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import read_one, write_one
from manyhot.kernels.compiler.jit import kernel
from manyhot.recommending.histories import Histories, stable_order
from manyhot.recommending.largest import key_of, number_in, put_largest_first
from manyhot.recommending.names import starts_of
from manyhot.threads import map_in_order

_MOST_NEIGHBOURS = 200
# Items further apart in a history do not count as a pair, which bounds the work for a row.
_WINDOW = 200
_FOLLOWING_WEIGHTS = 0.7 ** np.arange(10)
# In a large log, rare items keep fewer neighbours, so that a table stays within these.
_ENTRIES_FOR_ANY_LOG = 20_000_000
_ENTRIES_PER_ROW = 4
_ZERO = np.float32(0)


class Neighbours(NamedTuple):
    """Those of item i lie from `starts[i]` up to `starts[i + 1]`, in no order."""

    starts: Array  # int64
    items: Array  # uint32
    values: Array  # bfloat16, as uint16

    @staticmethod
    def none(items: int) -> "Neighbours":
        starts = np.zeros(items + 1, np.int64)
        return Neighbours(starts, np.empty(0, np.uint32), np.empty(0, np.uint16))

    def of(self, item: int) -> tuple[Array, Array]:
        entries = slice(self.starts[item], self.starts[item + 1])
        return self.items[entries], (self.values[entries].astype(np.uint32) << 16).view(np.float32)


class Pairs(NamedTuple):
    """Histories that hold no item twice, and the rows that each item has in them."""

    starts: Array
    items: Array
    owners: Array
    item_starts: Array
    item_rows: Array
    scales: Array  # float32: one over the root of each item's number of users

    @staticmethod
    def of(distinct: Histories, counts: Array) -> "Pairs":
        scales = (np.maximum(counts, 1) ** -0.5).astype(np.float32)
        by_item = starts_of(counts), stable_order(distinct.items)
        return Pairs(distinct.starts, distinct.items, distinct.owners(), *by_item, scales)


def together(pairs: Pairs, threads: int) -> tuple[Neighbours, Array]:
    """By the users that two items share, of whom a busy one counts less. Also each item's sum."""
    user_weights = np.maximum(np.diff(pairs.starts), 1) ** -0.5
    return _neighbours(pairs, user_weights, -_WINDOW, np.ones(2 * _WINDOW + 1), threads)


def following(pairs: Pairs, threads: int) -> Neighbours:
    """By how often, and how soon, one item comes after another."""
    return _neighbours(pairs, np.ones(len(pairs.starts) - 1), 1, _FOLLOWING_WEIGHTS, threads)[0]


def _neighbours(
    pairs: Pairs, user_weights: Array, first_lag: int, lag_weights: Array, threads: int
) -> tuple[Neighbours, Array]:
    size = len(pairs.scales)
    starts = starts_of(_room(np.diff(pairs.item_starts), len(lag_weights)))
    table = Neighbours(starts, np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.uint16))
    lengths, sums = np.empty(size, np.int64), np.empty(size, np.float32)
    weights = user_weights.astype(np.float32), lag_weights.astype(np.float32)

    def fill(worker: int) -> None:
        room = np.zeros(size, np.float32), np.empty(size + 1, np.uint32), np.empty(size, np.int64)
        _fill(worker, threads, pairs, first_lag, *weights, room, table, lengths, sums)

    list(map_in_order(fill, range(threads), threads))
    _close_gaps(table, lengths)
    return Neighbours(starts, table.items[: starts[-1]], table.values[: starts[-1]]), sums


def _room(counts: Array, most_per_user: int) -> Array:
    """How many neighbours each item may keep."""
    allowed = max(_ENTRIES_FOR_ANY_LOG, _ENTRIES_PER_ROW * counts.sum())
    most = min(_MOST_NEIGHBOURS, len(counts))
    per_user = most_per_user
    while (room := np.minimum(counts * per_user, most)).sum() > allowed:
        per_user = per_user * 7 // 8
    return np.asarray(room)


@kernel
def _fill(
    worker: int,
    workers: int,
    pairs: Pairs,
    first_lag: int,
    user_weights: Array,
    lag_weights: Array,
    room: tuple[Array, Array, Array],
    table: Neighbours,
    lengths: Array,
    sums: Array,
) -> None:
    """Items are in order of their users, so taking them in turn evens out the work."""
    totals, touched, keys = room
    scales = pairs.scales
    for item in range(worker, len(scales), workers):
        count = 0
        for entry in range(pairs.item_starts[item], pairs.item_starts[item + 1]):
            row = pairs.item_rows[entry]
            user, origin = pairs.owners[row], row + first_lag
            weight = user_weights[user]
            end = min(pairs.starts[user + 1], origin + len(lag_weights))
            for place in range(max(pairs.starts[user], origin), end):
                other = touched[np.uint64(count)] = pairs.items[np.uint64(place)]
                count += totals[other] == 0
                totals[other] += weight * lag_weights[np.uint64(place - origin)]
        found = 0
        for place in range(count):
            other = touched[place]
            keys[np.uint64(found)] = key_of(totals[other] * scales[other], other)
            found += other != item
        first = table.starts[item]
        lengths[item] = put_largest_first(keys, found, table.starts[item + 1] - first)
        sums[item] = 0
        for place in range(lengths[item]):
            other = table.items[first + place] = number_in(keys[place])
            write_one(table.values, first + place, totals[other] * scales[other] * scales[item])
            sums[item] += read_one(table.values, first + place, _ZERO)
        for place in range(count):
            totals[touched[place]] = 0


@kernel
def _close_gaps(table: Neighbours, lengths: Array) -> None:
    end = 0
    for item in range(len(lengths)):
        first = table.starts[item]
        table.starts[item] = end
        for entry in range(first, first + lengths[item]):
            table.items[np.uint64(end)] = table.items[np.uint64(entry)]
            table.values[np.uint64(end)] = table.values[np.uint64(entry)]
            end += 1
    table.starts[len(lengths)] = end
