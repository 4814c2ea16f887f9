"""Questions about a table's contents, which change nothing.

A search keeps the greatest scores of each query in a heap whose root is the least of them.
"""

import functools
from collections.abc import Callable

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import prefetch_span, read
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import lane_sum, prefetch, splat
from manyhot.kernels.cpu.hashing import combine
from manyhot.kernels.cpu.index import MAX_SEEN, home, probe
from manyhot.kernels.cpu.modes import beats

# Scores are passed over this many at a time, by a loop that has no branch.
_GROUP = 64
_LANES = 16
_ROWS_AHEAD = 16


@kernel
def list_members(slots: Array, field: int, ids: Array, flags: Array) -> None:
    """Write the ID of each of the field's rows, and True, at the row's number."""
    for i in range(len(slots)):
        if slots[i]["tag"] == field + 1 and slots[i]["row"] >= 0:
            row = np.uint64(slots[i]["row"])
            ids[row] = slots[i]["id"]
            flags[row] = True


@kernel
def find_counts(slots: Array, fields: Array, ids: Array, counts: Array) -> None:
    for i in range(len(ids)):
        counts[i] = home(fields[i], ids[i], len(slots))
        prefetch(slots, counts[i])
    for i in range(len(ids)):
        counts[i] = slots[probe(slots, counts[i], fields[i], ids[i])]["count"] & MAX_SEEN


@kernel
def sum_histories(slots: Array, is_wanted: Array, latest: Array, ranks: Array) -> np.uint64:
    """A checksum of the wanted slots' IDs with their counts and steps, in any order.

    A hash deals them out to the places of `latest`, a power of two. Each place keeps the slot that
    was seen last, and in `ranks` its step with a hash that settles ties.
    """
    total = np.uint64(0)
    half = np.uint64(32)
    for i in range(len(slots)):
        if is_wanted[i]:
            step = np.uint64(slots[i]["step"])
            key = combine(np.uint64(slots[i]["tag"]), slots[i]["id"])
            total += combine(key, np.uint64(slots[i]["count"]) << half | step)
            place = key & np.uint64(len(latest) - 1)
            rank = step << half | key >> half
            if rank >= ranks[place]:
                ranks[place] = rank
                latest[place] = slots[i]
    return total


@functools.cache
def score_rows(real: type) -> Callable[..., None]:
    """A kernel over `rows`: their dot products with each query. The `matrix` may hold halves."""

    def score_each_row(
        start: int, stop: int, matrix: Array, rows: Array, queries: Array, scores: Array
    ) -> None:
        stride = matrix.shape[1]
        width = queries.shape[1]
        zero = splat(real(0), _LANES)
        for i in range(start, stop):
            prefetch_span(matrix, rows[min(i + _ROWS_AHEAD, stop - 1)] * stride, width)
            first = rows[i] * stride
            for query in range(len(queries)):
                total = zero
                for column in range(0, width, _LANES):
                    weights = read(matrix, first + column, width - column, zero)
                    total += weights * read(queries, query * width + column, width - column, zero)
                scores[query, i] = lane_sum(total)

    return kernel(score_each_row)


@kernel
def keep_best(
    start: int, stop: int, scores: Array, rows: Array, best: Array, best_rows: Array
) -> None:
    """Take the `scores` of these `rows` into the heaps, whose unused places have a negative row."""
    for query in range(start, stop):
        heap = best[query]
        heap_rows = best_rows[query]
        for first in range(0, len(rows), _GROUP):
            group = scores[query, first : first + _GROUP]
            if heap_rows[0] >= 0 and _count_at_most(group, heap[0]) == len(group):
                continue
            for i in range(len(group)):
                if heap_rows[0] < 0 or beats(group[i], heap[0]):
                    _replace_least(heap, heap_rows, group[i], rows[first + i])


@inline
def _count_at_most(scores: Array, bound: float) -> int:
    count = 0
    for i in range(len(scores)):
        count += scores[i] <= bound
    return count


@inline
def _replace_least(heap: Array, rows: Array, score: float, row: int) -> None:
    place = 0
    while 2 * place + 1 < len(heap):
        child = 2 * place + 1
        if child + 1 < len(heap) and (rows[child + 1] < 0 or beats(heap[child], heap[child + 1])):
            child += 1
        if rows[child] >= 0 and not beats(score, heap[child]):
            break
        heap[place] = heap[child]
        rows[place] = rows[child]
        place = child
    heap[place] = score
    rows[place] = row
