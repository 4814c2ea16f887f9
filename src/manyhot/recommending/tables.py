"""What a model knows of its items."""

from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import write
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import lane_sum, load, multiply_add, splat
from manyhot.recommending.histories import Histories, stable_order
from manyhot.recommending.neighbours import Neighbours, Pairs, following, together
from manyhot.recommending.vectors import Subspace, leading_subspace

LANES = 8
# The columns of `Tables.facts`, all of them logarithms. The last three belong to a request.
USERS, VECTOR_SIZE, NEARNESS, TREND, LONG_TREND, LENGTH, STRENGTH, PRIOR = range(LANES)
# Else a crawler's rows would be all that is popular now.
_MOST_ITEMS_OF_USER = 2000
# The shares of the log, before a request, in which the two trends count an item's users.
_TREND_SHARES = np.array([0.01, 0.08])
# A row's part in what is popular now falls by e over this share of the log, or so many rows.
_RECENT_SHARE, _LEAST_RECENT_ROWS = 0.08, 1000
# Neighbours favour rare items. This power of an item's users makes up for it.
_BOOST = 0.125
# These keep the logarithms finite for an item without a vector or neighbours.
_LEAST_SIZE, _LEAST_NEARNESS = 1e-4, 1e-3


class Tables(NamedTuple):
    together: Neighbours
    following: Neighbours  # none without a clock
    vectors: Array  # float16, as int16, for the commonest items
    facts: Array  # float32
    boosts: Array  # float32
    popularity: Array  # float32: each item's share of the latest rows
    popular: Array  # uint32: the items by that


class Trends:
    """Counts each item's users in the rows just before a time, which only moves forward."""

    def __init__(self, distinct: Histories, size: int) -> None:
        order = np.argsort(distinct.times)
        self._times = distinct.times[order]
        self._items = distinct.items[order]
        self._windows = (_TREND_SHARES * len(order)).astype(np.int64)
        self._counts = np.zeros((size, len(self._windows)), np.float32)
        self._passed = 0

    def write(self, times: Array, items: Array, facts: Array) -> None:
        """Write the trends of each row of `items`, at its time, into its `facts`."""
        ends = np.append(self._passed, self._times.searchsorted(times))
        counts = np.empty((*items.shape, len(self._windows)), np.float32)
        _count_recent(self._items, self._windows, ends, items, self._counts, counts)
        facts[..., TREND : LONG_TREND + 1] = np.log(counts + 1)
        self._passed = ends[-1]

    def recent_users(self) -> Array:
        """Each item's users, of whom the earlier count less."""
        later_rows = len(self._times) - self._times.searchsorted(self._times, "right")
        span = max(_RECENT_SHARE * len(later_rows), _LEAST_RECENT_ROWS)
        return np.bincount(self._items, np.exp(later_rows / -span), len(self._counts))


def counted(histories: Histories) -> Histories:
    """The rows that the tables count."""
    return histories.distinct().latest(_MOST_ITEMS_OF_USER)


def build_tables(
    histories: Histories,
    size: int,
    earlier: Subspace | None,
    *,
    has_clock: bool,
    seed: int,
    threads: int,
) -> tuple[Tables, Subspace]:
    """The tables of `size` items, and a subspace that speeds a build on nearly the same rows."""
    distinct = counted(histories)
    counts = recent = np.bincount(distinct.items, minlength=size)
    facts = np.zeros((size, LANES), np.float32)
    if has_clock:
        trends = Trends(distinct, size)
        trends.write(np.array([np.inf]), np.arange(size, dtype=np.uint32)[None], facts[None])
        recent = trends.recent_users()
        del trends
    pairs = Pairs.of(distinct, counts)
    del distinct
    subspace = leading_subspace(pairs, earlier, seed, threads)
    vectors, squares = np.empty(subspace.vectors.shape, np.int16), np.zeros(size, np.float32)
    _halve(subspace.vectors, vectors, squares)
    near, nearness = together(pairs, threads)
    facts[:, USERS] = np.log1p(counts)
    facts[:, VECTOR_SIZE] = np.log(np.sqrt(squares) + _LEAST_SIZE)
    facts[:, NEARNESS] = np.log(nearness + _LEAST_NEARNESS)
    popularity = (recent / recent.sum()).astype(np.float32)
    tables = Tables(
        together=near,
        following=following(pairs, threads) if has_clock else Neighbours.none(size),
        vectors=vectors,
        facts=facts,
        boosts=(np.maximum(counts, 1) ** _BOOST).astype(np.float32),
        popularity=popularity,
        # The bits of floats that are not negative are in their order.
        popular=stable_order(~popularity.view(np.uint32)),
    )
    return tables, subspace


@kernel
def _halve(vectors: Array, halves: Array, squares: Array) -> None:
    rank = vectors.shape[1]
    for item in range(len(vectors)):
        total = splat(np.float32(0), LANES)
        for at in range(item * rank, (item + 1) * rank, LANES):
            numbers = load(vectors, at, LANES)
            write(halves, at, LANES, numbers)
            total = multiply_add(numbers, numbers, total)
        squares[item] = lane_sum(total)


@kernel
def _count_recent(
    by_time: Array, windows: Array, ends: Array, items: Array, counts: Array, out: Array
) -> None:
    for request in range(len(items)):
        for window in range(len(windows)):
            for row in range(ends[request], ends[request + 1]):
                counts[by_time[row], window] += 1
                if row >= windows[window]:
                    counts[by_time[row - windows[window]], window] -= 1
            for place in range(items.shape[1]):
                out[request, place, window] = counts[items[request, place], window]
