"""Keep the greatest scores of each query, in a heap whose root is the least of them."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu.modes import beats

# Scores are passed over this many at a time, by a loop that has no branch.
_GROUP = 64


@kernel
def list_members(slots: Array, field: int, ids: Array, flags: Array) -> None:
    for i in range(len(slots)):
        if slots[i]["tag"] == field + 1 and slots[i]["row"] >= 0:
            row = np.uint64(slots[i]["row"])
            ids[row] = slots[i]["id"]
            flags[row] = True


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
