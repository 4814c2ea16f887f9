"""Find and arrange equal indices."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel, simd
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.cpu.hashing import mix

_AHEAD = 16
# Clearing a bit for every row pays while there are at most this many rows per index.
_SPARSEST_BITMAP = 2048


def transpose_pattern(
    offsets: Array, columns: Array, new_offsets: Array, order: Array, rows: Array, *, threads: int
) -> None:
    """Sort entries by column, stably. `order` gets their old places, and `rows` their rows."""
    size = len(new_offsets) - 1
    threads = parallel.threads_for(len(columns), threads)
    # Each part of the rows counts into an array of its own; they must not outweigh the entries.
    parts = max(1, min(threads, len(columns) // max(size, 1)))
    bounds = np.searchsorted(offsets, np.arange(parts + 1) * len(columns) // parts)
    cursors = np.zeros((parts, size), np.int64)
    parallel.run(_count, parts, threads, bounds, offsets, columns, cursors)
    _accumulate(cursors, new_offsets)
    parallel.run(_place, parts, threads, bounds, offsets, columns, cursors, order, rows)


@kernel
def _count(
    start: int, stop: int, bounds: Array, offsets: Array, columns: Array, counts: Array
) -> None:
    for part in range(start, stop):
        for entry in range(offsets[bounds[part]], offsets[bounds[part + 1]]):
            counts[part, columns[entry]] += 1


@kernel
def _accumulate(counts: Array, offsets: Array) -> None:
    total = offsets[0] = 0
    for column in range(counts.shape[1]):
        for part in range(counts.shape[0]):
            counts[part, column], total = total, total + counts[part, column]
        offsets[column + 1] = total


@kernel
def _place(
    start: int,
    stop: int,
    bounds: Array,
    offsets: Array,
    columns: Array,
    cursors: Array,
    order: Array,
    rows: Array,
) -> None:
    for part in range(start, stop):
        for row in range(bounds[part], bounds[part + 1]):
            for entry in range(offsets[row], offsets[row + 1]):
                coming = cursors[part, columns[min(entry + _AHEAD, len(columns) - 1)]]
                simd.prefetch(order, coming)
                simd.prefetch(rows, coming)
                place = cursors[part, columns[entry]]
                cursors[part, columns[entry]] = place + 1
                order[place], rows[place] = entry, row


def has_repeats(indices: Array, size: int, *, threads: int) -> bool:
    """Whether any of `indices`, which lie in range(size), comes twice."""
    if size > _SPARSEST_BITMAP * len(indices):
        ordered = np.sort(indices)
        return bool((ordered[1:] == ordered[:-1]).any())
    return _mark(indices, np.zeros(size // 64 + 1, np.uint64))


@kernel
def _mark(indices: Array, seen: Array) -> bool:
    for at in range(len(indices)):
        index = np.uint64(indices[at])
        word, bit = index >> np.uint64(6), np.uint64(1) << (index & np.uint64(63))
        if seen[word] & bit:
            return True
        seen[word] |= bit
    return False


def merge_repeats(
    indices: Array, rows: Array, distinct: Array, merged: Array, *, threads: int
) -> int:
    """Sum the `rows` of equal indices, in their order, and return how many indices differ."""
    slots = np.full(2 << len(indices).bit_length(), -1, np.int64)
    return _merge(indices, rows, slots, distinct, merged)


@kernel
def _merge(indices: Array, rows: Array, slots: Array, distinct: Array, merged: Array) -> int:
    count, last_slot = 0, len(slots) - 1
    for at in range(len(indices)):
        coming = indices[min(at + _AHEAD, len(indices) - 1)]
        simd.prefetch(slots, np.int64(mix(np.uint64(coming))) & last_slot)
        slot = np.int64(mix(np.uint64(indices[at]))) & last_slot
        while slots[slot] >= 0 and distinct[slots[slot]] != indices[at]:
            slot = (slot + 1) & last_slot
        place = slots[slot]
        if place < 0:
            slots[slot], distinct[count] = count, indices[at]
            for column in range(rows.shape[1]):
                merged[count, column] = rows[at, column]
            count += 1
        else:
            for column in range(rows.shape[1]):
                merged[place, column] += rows[at, column]
    return count
