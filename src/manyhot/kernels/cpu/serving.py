"""A read-only index from (field, ID) to a row, and the linear model's score over it.

The keys of bucket b are `keys[starts[b]:starts[b + 1]]`. Each is three int32: the two halves of
the ID, and the field. A key's place is its row number, so no slot is empty and none is spent on it.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import prefetch, where
from manyhot.kernels.cpu.index import NO_ROW, home

_GROUP = 128
_ALWAYS_READ = 3


@kernel
def count_buckets(fields: Array, ids: Array, starts: Array) -> None:
    for i in range(len(ids)):
        starts[home(fields[i], ids[i], len(starts) - 1)] += 1


@kernel
def place_keys(fields: Array, ids: Array, starts: Array, keys: Array, rows: Array) -> None:
    """Fill buckets from their ends, which `starts` holds at first. Writes each ID's row."""
    for i in range(len(ids)):
        bucket = home(fields[i], ids[i], len(starts) - 1)
        starts[bucket] -= 1
        row = rows[i] = starts[bucket]
        keys[row, 0], keys[row, 1], keys[row, 2] = ids[i], ids[i] >> 32, fields[i]


@inline
def _holds(keys: Array, row: int, field: int, id_: int) -> bool:
    key = keys[np.uint64(row)]
    return bool((key[0] == np.int32(id_)) & (key[1] == np.int32(id_ >> 32)) & (key[2] == field))


@inline
def _find_group(starts: Array, keys: Array, fields: Array, ids: Array, rows: Array) -> None:
    """In three rounds, so that the cache misses of each overlap."""
    for i in range(len(ids)):
        rows[i] = home(fields[i], ids[i], len(starts) - 1)
        prefetch(starts, rows[i])
    for i in range(len(ids)):
        prefetch(keys, 3 * np.int64(starts[rows[i]]))
        prefetch(keys, 3 * (np.int64(starts[rows[i]]) + _ALWAYS_READ) - 1)
    for i in range(len(ids)):
        first, last = starts[rows[i]], min(starts[rows[i] + 1], len(keys))
        # Buckets are short and of random length. Reading past their end spares a wrong branch.
        found = np.int64(NO_ROW)
        for step in range(_ALWAYS_READ):
            row = min(first + step, len(keys) - 1)
            found = where(_holds(keys, row, fields[i], ids[i]), np.int64(row), found)
        for row in range(first + _ALWAYS_READ, last):
            found = where(_holds(keys, row, fields[i], ids[i]), np.int64(row), found)
        rows[i] = found


@kernel
def find_keys(starts: Array, keys: Array, fields: Array, ids: Array, rows: Array) -> None:
    rows[:] = NO_ROW
    for at in range(0, len(ids) if len(keys) else 0, _GROUP):
        stop = at + _GROUP
        _find_group(starts, keys, fields[at:stop], ids[at:stop], rows[at:stop])


@kernel
def score_keys(
    index: tuple[Array, Array, Array],
    halves: Array | None,
    offsets: Array,
    features: tuple[Array, Array, Array],
    rows: Array,
    bias: float,
    scale: float,
    outputs: Array,
) -> None:
    """Write `bias` plus `scale` times each example's weighted sum. `rows` is working space.

    Half-precision weights come as their bits, and `halves` has the value of each.
    """
    starts, keys, weights = index
    fields, ids, values = features
    size = offsets[len(outputs)]
    find_keys(starts, keys, fields[:size], ids[:size], rows[:size])
    for i in range(min(size, _GROUP)):
        prefetch(weights, rows[i])
    for example in range(len(outputs)):
        total = 0.0
        for i in range(offsets[example], offsets[example + 1]):
            prefetch(weights, rows[min(i + _GROUP, size - 1)])
            if rows[i] >= 0:
                stored = weights[rows[i], 0]
                total += (stored if halves is None else halves[stored]) * np.float64(values[i])
        outputs[example] = bias + scale * total
