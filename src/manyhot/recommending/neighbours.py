"""Each item's nearest items: those that share its users, and those that come soon after it."""

from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import prefetch_span, write_one
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import prefetch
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
_PIECES_PER_THREAD = 64
# For prefetching: how many of an item's rows ahead, and how many rows on each side of one.
_AHEAD, _USUAL_REACH = 8, 24
_ZERO = np.float32(0)


class Neighbours(NamedTuple):
    """Each item's neighbours. Those of item i lie from `starts[i]` up to `starts[i + 1]`."""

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


class _Weights(NamedTuple):
    """What a pair of rows counts: by its user, and by its lag from `first_lag` on."""

    users: Array
    lags: Array
    first_lag: int


def together(pairs: Pairs, threads: int) -> tuple[Neighbours, Array]:
    """Neighbours by shared users, of whom a busy one counts less, and each item's sum of them."""
    user_weights = np.maximum(np.diff(pairs.starts), 1) ** -0.5
    return _neighbours(pairs, user_weights, -_WINDOW, np.ones(2 * _WINDOW + 1), threads)


def following(pairs: Pairs, threads: int) -> Neighbours:
    """Neighbours by how often, and how soon, one item comes after another."""
    return _neighbours(pairs, np.ones(len(pairs.starts) - 1), 1, _FOLLOWING_WEIGHTS, threads)[0]


def _neighbours(
    pairs: Pairs, user_weights: Array, first_lag: int, lag_weights: Array, threads: int
) -> tuple[Neighbours, Array]:
    size = len(pairs.scales)
    starts = starts_of(_room(np.diff(pairs.item_starts), len(lag_weights)))
    table = Neighbours(starts, np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.uint16))
    lengths, sums = np.empty(size, np.int64), np.empty(size, np.float32)
    weights = _Weights(user_weights.astype(np.float32), lag_weights.astype(np.float32), first_lag)
    pieces = threads * _PIECES_PER_THREAD
    bounds = pairs.item_starts.searchsorted(np.arange(pieces + 1) * len(pairs.items) // pieces)
    bounds[-1] = size

    def fill(worker: int) -> None:
        totals = np.column_stack([np.zeros(size, np.float32), pairs.scales])
        spare = np.empty(size + 1, np.uint32), np.empty(size, np.float32), np.empty(size, np.int64)
        for piece in range(worker, pieces, threads):
            start, stop = bounds[piece], bounds[piece + 1]
            _fill(start, stop, pairs, weights, totals, spare, table, lengths, sums)

    list(map_in_order(fill, range(threads), threads))
    _close_gaps(table, lengths)
    return Neighbours(starts, table.items[: starts[-1]], table.values[: starts[-1]]), sums


def _room(counts: Array, per_user: int) -> Array:
    """How many neighbours each item may keep: at most `per_user` for each of its users."""
    allowed = max(_ENTRIES_FOR_ANY_LOG, _ENTRIES_PER_ROW * counts.sum())
    most = min(_MOST_NEIGHBOURS, len(counts))
    while (room := np.minimum(counts * per_user, most)).sum() > allowed:
        per_user = per_user * 7 // 8
    return np.asarray(room)


@kernel
def _fill(
    start: int,
    stop: int,
    pairs: Pairs,
    weights: _Weights,
    totals: Array,
    spare: tuple[Array, Array, Array],
    table: Neighbours,
    lengths: Array,
    sums: Array,
) -> None:
    """Find the neighbours of the items from `start` up to `stop`.

    `totals` has each item's total beside its scale, so that both come in one cache line.
    """
    touched, values, keys = spare
    for item in range(start, stop):
        count = 0
        for entry in range(pairs.item_starts[item], pairs.item_starts[item + 1]):
            _prefetch_rows(pairs, weights, entry)
            count = _add_row(pairs, weights, pairs.item_rows[entry], totals, touched, count)
        found = 0
        for place in range(count):
            other = touched[place]
            values[place] = totals[other, 0] * totals[other, 1] * totals[item, 1]
            totals[other, 0] = 0
            keys[np.uint64(found)] = key_of(values[place], place)
            found += other != item
        first = table.starts[item]
        lengths[item] = put_largest_first(keys, found, table.starts[item + 1] - first)
        total = _ZERO
        for rank in range(lengths[item]):
            place = number_in(keys[rank])
            table.items[first + rank] = touched[place]
            write_one(table.values, first + rank, values[place])
            total += values[place]
        sums[item] = total


@inline
def _prefetch_rows(pairs: Pairs, weights: _Weights, entry: int) -> None:
    """An item's rows lie anywhere. Each leads to its user, so those are asked for later."""
    last = len(pairs.item_rows) - 1
    far = pairs.item_rows[min(entry + _AHEAD, last)]
    near = pairs.item_rows[min(entry + _AHEAD // 2, last)]
    prefetch(pairs.owners, far)
    prefetch_span(pairs.items, far - _USUAL_REACH, 2 * _USUAL_REACH)
    prefetch(pairs.starts, pairs.owners[near])
    prefetch(weights.users, pairs.owners[near])


@inline
def _add_row(
    pairs: Pairs, weights: _Weights, row: int, totals: Array, touched: Array, count: int
) -> int:
    """Add to the totals of the items around a row. Returns how many have been `touched`."""
    user, origin = pairs.owners[row], row + weights.first_lag
    weight = weights.users[user]
    end = min(pairs.starts[user + 1], origin + len(weights.lags))
    for place in range(max(pairs.starts[user], origin), end):
        other = touched[np.uint64(count)] = pairs.items[np.uint64(place)]
        count += totals[other, 0] == 0
        totals[other, 0] += weight * weights.lags[np.uint64(place - origin)]
    return count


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
