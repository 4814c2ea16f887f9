"""Send each ID to the rank that owns it.

Rank r of n owns the r-th of n equal ranges of a 32-bit hash. Checkpoints rely on that to tell
which shards a rank must read, so the hash never changes.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu.distinct import Bags, span_of
from manyhot.kernels.cpu.hashing import combine, scale_down
from manyhot.kernels.cpu.index import MAX_SEEN, PADDING

KEY = np.dtype([("id", "i8"), ("field", "i4"), ("repeats", "i4")])


@inline
def _owner(field: int, id_: int, ranks: int) -> int:
    # This differs from the index's hash, or a rank's IDs would crowd one stretch of its slots.
    bits = combine(combine(np.uint64(0), field), id_)
    return scale_down(bits, ranks)


@kernel
def find_owners(fields: Array, ids: Array, ranks: int, owners: Array) -> None:
    for i in range(len(ids)):
        owners[i] = _owner(fields[i], ids[i], ranks)


@kernel
def sort_by_owner(
    fields: Array,
    ids: Array,
    repeats: Array,
    padding: Array,
    ends: Array,
    places: Array,
    keys: Array,
) -> None:
    """Fill `keys` rank by rank, keeping the order within each, and write where each ID went.

    `ends` is a zero for each rank, and gets where its keys end. `padding` holds one ID or none.
    """
    for i in range(len(ids)):
        places[i] = _owner(fields[i], ids[i], len(ends))
    for i in range(len(ids)):
        if len(padding) and ids[i] == padding[0]:
            places[i] = PADDING
        else:
            ends[np.uint64(places[i])] += 1
    start = 0
    for rank in range(len(ends)):
        owned = ends[rank]
        ends[rank] = start
        start += owned
    for i in range(len(ids)):
        if places[i] != PADDING:
            owner = np.uint64(places[i])
            places[i] = ends[owner]
            ends[owner] += 1
            key = keys[np.uint64(places[i])]
            key["id"] = ids[i]
            key["field"] = fields[i]
            key["repeats"] = repeats[i]


@kernel
def add_repeats(bags: Bags, inverse: Array, keys: Array, repeats: Array) -> None:
    """Add how often each rank saw an ID to `repeats`. Each rank's keys are one sample."""
    for bag in range(bags.fields * bags.samples):
        first, source, length = span_of(bags, bag)
        for i in range(length):
            place = np.uint32(inverse[np.uint64(first + i)])
            total = np.int64(repeats[place]) + keys[np.uint64(source + i)]["repeats"]
            repeats[place] = min(total, MAX_SEEN)
