"""A read-only index from (field, ID) to a row, and the linear model's score over it.

The keys of bucket b are `keys[starts[b]:starts[b + 1]]`. Each is three int32: the two halves of
the ID, and the field. A key's place is its row number, so no slot is empty and none is spent on it.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bitmask, load, lowest_bit, prefetch
from manyhot.kernels.cpu.index import NO_ROW, home

# How far ahead memory is asked for. Most IDs are in the cache, so it takes this many to keep
# enough of the others on their way.
_AHEAD = 256
# The first keys of a bucket are compared at once, as one vector. Every third lane starts a key.
_LANES = 16
_FIRST_LANES = 0b001_001_001_001_001
_KEYS_IN_VECTOR = 5

# The kinds of `models.stand_ins`. A feature with this ID stands for its column's typical value.
NEW, TYPICAL = range(2)
TYPICAL_ID = 0x6A09E667F3BCC908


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
def _search_bucket(starts: Array, keys: Array, field: int, id_: int) -> int:
    bucket = home(field, id_, len(starts) - 1)
    for row in range(starts[bucket], min(starts[bucket + 1], len(keys))):
        if _holds(keys, row, field, id_):
            return row
    return NO_ROW


@inline
def _prefetch_keys(keys: Array, row: int) -> None:
    prefetch(keys, 3 * row)
    prefetch(keys, 3 * row + _LANES - 1)


@kernel
def find_keys(starts: Array, keys: Array, fields: Array, ids: Array, rows: Array) -> None:
    """Write each ID's row. On the way `rows` holds its bucket, and then that bucket's start."""
    size = len(ids)
    if len(keys) <= _KEYS_IN_VECTOR:
        for i in range(size):
            rows[i] = _search_bucket(starts, keys, fields[i], ids[i])
        return
    for i in range(size):
        rows[i] = home(fields[i], ids[i], len(starts) - 1)

    for i in range(min(size, _AHEAD)):
        prefetch(starts, rows[i])
    for i in range(size):
        prefetch(starts, rows[np.uint64(min(i + _AHEAD, size - 1))])
        rows[i] = starts[np.uint64(rows[i])]

    for i in range(min(size, _AHEAD)):
        _prefetch_keys(keys, rows[i])
    for i in range(size):
        _prefetch_keys(keys, rows[np.uint64(min(i + _AHEAD, size - 1))])
        # Buckets are short and of random length. Reading past their end spares a wrong branch.
        first = min(rows[i], len(keys) - _KEYS_IN_VECTOR - 1)
        alike = bitmask(load(keys, 3 * first, _LANES) == np.int32(ids[i])) & np.uint64(_FIRST_LANES)
        lane = lowest_bit(alike | np.uint64(1 << 3 * _KEYS_IN_VECTOR))
        row = int(first + np.uint8(lane) // np.uint8(3))
        if not _holds(keys, row, fields[i], ids[i]):
            row = _search_bucket(starts, keys, fields[i], ids[i])
        rows[i] = row


@inline
def position_in_cell(fields: Array, first: int, feature: int, positions: int) -> int:
    """How many features of its field come before it, in a row that starts at `first`."""
    most = min(feature - first, positions - 1)
    position = 0
    while position < most and fields[feature - position - 1] == fields[feature]:
        position += 1
    return position


@inline
def find_stand_in(
    stand_ins: Array, fields: Array, first: int, feature: int, is_typical: bool
) -> tuple[int, int, int]:
    position = position_in_cell(fields, first, feature, stand_ins.shape[2])
    return fields[feature], TYPICAL if is_typical else NEW, position


@kernel
def score_keys(
    index: tuple[Array, Array, Array, Array],
    halves: Array | None,
    offsets: Array,
    features: tuple[Array, Array, Array],
    rows: Array,
    biases: Array,
    scales: Array,
    outputs: Array,
) -> None:
    """Write each output's bias, plus its scale times the example's weighted sum.

    `rows` gets each ID's row. Half-precision weights come as their bits, and `halves` has the
    value of each. An ID without a row takes its stand-in.
    """
    starts, keys, weights, stand_ins = index
    fields, ids, values = features
    size = offsets[len(outputs)]
    find_keys(starts, keys, fields[:size], ids[:size], rows[:size])
    width = len(biases)
    for i in range(min(size, _AHEAD)):
        prefetch(weights, rows[i] * width)
    flat_outputs = outputs.reshape(-1)
    for example in range(len(outputs)):
        for k in range(np.uint64(width)):
            total = 0.0
            for i in range(np.uint64(offsets[example]), np.uint64(offsets[example + 1])):
                prefetch(weights, rows[min(i + np.uint64(_AHEAD), np.uint64(size - 1))] * width)
                if rows[i] >= 0:
                    stored = weights[np.uint64(rows[i]), k]
                    total += (stored if halves is None else halves[stored]) * np.float64(values[i])
                elif values[i] == 1 and fields[i] < len(stand_ins):
                    first, is_typical = offsets[example], ids[i] == TYPICAL_ID
                    found = find_stand_in(stand_ins, fields, first, int(np.int64(i)), is_typical)
                    total += stand_ins[found][k]
            flat_outputs[np.uint64(example * width) + k] = biases[k] + scales[k] * total
