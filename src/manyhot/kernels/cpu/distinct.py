"""Find the distinct IDs of a batch, so that each meets the index and the optimizer only once.

A batch is `samples` by `fields` bags, and its input runs sample by sample. Kernels go through it
field by field instead, because one field's IDs and rows fit in the cache. A *position* counts IDs
in that order, and a *source* in the order of the input.
"""

from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import prefetch
from manyhot.kernels.cpu.hashing import mix

# How far ahead memory is asked for. Of a bag, only the first few cache lines are.
_BAGS_AHEAD = 8
_SLOTS_AHEAD = 16
_IDS_PER_LINE = 8
_MOST_IDS_PREFETCHED = 64
# IDs are copied and hashed this many at a time, which stay in the cache until they are entered.
BLOCK = 1024
# A hash table up to this size gets this many slots for each ID, since that costs no cache misses.
_SMALL_TABLE = 4096
_SPARSENESS = 8


class Bags(NamedTuple):
    """A batch's bags. Each has `length` IDs, or `length` is -1 and the arrays say where they start.

    The batch and its result go sample by sample, unless they go `by_field`.
    """

    samples: int
    fields: int
    length: int
    positions: Array
    sources: Array
    by_field: bool


class Spaces(NamedTuple):
    """The table's field that each field of some bags looks up. Neighbours may share one.

    Space i is the run of the bags' fields from `bounds[i]` to `bounds[i + 1]`.
    """

    numbers: Array
    bounds: Array


@inline
def position_of(bags: Bags, bag: int) -> int:
    """Where a bag starts. Bags too are counted field by field."""
    return bag * bags.length if bags.length >= 0 else int(bags.positions[np.uint64(bag)])


@inline
def place_in_batch(bags: Bags, field: int, sample: int) -> int:
    """Which of the batch's bags this is, and so which row of the result."""
    return field * bags.samples + sample if bags.by_field else sample * bags.fields + field


@inline
def source_of(bags: Bags, field: int, sample: int) -> int:
    if bags.length >= 0:
        return place_in_batch(bags, field, sample) * bags.length
    return int(bags.sources[np.uint64(field * bags.samples + sample)])


@inline
def span_of(bags: Bags, bag: int) -> tuple[int, int, int]:
    """A bag's first position, its first source and its length."""
    field, sample = divmod(bag, bags.samples)
    first = position_of(bags, bag)
    return first, source_of(bags, field, sample), position_of(bags, bag + 1) - first


@kernel
def find_distinct(
    start: int,
    stop: int,
    bags: Bags,
    bounds: Array,
    ids: Array,
    scratch: Array,
    blocks: Array,
    distinct: Array,
    repeats: Array,
    sizes: Array,
    inverse: Array,
) -> None:
    """List each space's IDs in order of first occurrence, from the space's first position on.

    `inverse` gets each position's place in that list. Worker i has `scratch[i]`, a hash table
    of at least `slots_for` a space's IDs, and `blocks[i]`, two rows of `BLOCK`.
    """
    for worker in range(start, stop):
        block, homes = blocks[worker, 0], blocks[worker, 1]
        for space in range(worker, len(bounds) - 1, len(scratch)):
            first = position_of(bags, bounds[space] * bags.samples)
            last = position_of(bags, bounds[space + 1] * bags.samples)
            slots = scratch[worker, : slots_for(last - first)]
            for i in range(len(slots)):
                slots[i] = -1
            found, counts = distinct[first:last], repeats[first:last]
            field = bounds[space]
            size, position, sample, taken = 0, first, 0, 0
            while position < last:
                filled, sample, taken = fill_block(
                    bags, ids, field, sample, bags.samples, taken, block
                )
                for i in range(filled):
                    homes[i] = mix(np.uint64(block[i])) & np.uint64(len(slots) - 1)
                out = inverse[position : position + filled]
                size = _insert(block, homes, slots, found, counts, size, out)
                position += filled
                if sample == bags.samples:
                    field += 1
                    sample = 0
            sizes[space] = size


@inline
def fill_block(
    bags: Bags, ids: Array, field: int, sample: int, end: int, taken: int, block: Array
) -> tuple[int, int, int]:
    """Copy a field's next IDs to `block`, going on after the first `taken` of this sample's.

    It stops before the sample `end`. Returns how many it copied, and the next `sample` and `taken`.
    """
    if bags.length == 1:
        filled = min(len(block), end - sample)
        for i in range(filled):
            block[i] = ids[np.uint64(place_in_batch(bags, field, sample + i))]
        return filled, sample + filled, 0
    filled = 0
    while sample < end and filled < len(block):
        bag = field * bags.samples + sample
        length = position_of(bags, bag + 1) - position_of(bags, bag)
        ahead = source_of(bags, field, min(sample + _BAGS_AHEAD, bags.samples - 1))
        for i in range(0, min(length + _IDS_PER_LINE - 1, _MOST_IDS_PREFETCHED), _IDS_PER_LINE):
            prefetch(ids, ahead + i)
        source, count = source_of(bags, field, sample) + taken, length - taken
        count = min(count, len(block) - filled)
        for i in range(count):
            block[np.uint64(filled + i)] = ids[np.uint64(source + i)]
        filled, taken = filled + count, taken + count
        if taken == length:
            sample, taken = sample + 1, 0
    return filled, sample, taken


@inline
def _insert(
    block: Array, homes: Array, slots: Array, found: Array, counts: Array, size: int, out: Array
) -> int:
    for i in range(len(out)):
        prefetch(slots, homes[np.uint64(min(i + _SLOTS_AHEAD, len(out) - 1))])
        id_, slot = block[i], np.uint64(homes[i])
        # Listing the ID before knowing whether it is new saves a branch that is hard to predict.
        found[np.uint64(size)], counts[np.uint64(size)] = id_, 0
        while True:
            place = min(np.uint64(np.uint32(slots[slot])), np.uint64(size))
            if found[place] == id_:
                break
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
        slots[slot] = out[i] = place
        counts[place] += 1
        size += place == np.uint64(size)
    return size


@inline
def slots_for(count: int) -> int:
    """The size of a hash table for this many IDs: a power of two, at most two thirds full."""
    slots = 16
    while slots * 2 < count * 3 or slots < min(count * _SPARSENESS, _SMALL_TABLE):
        slots *= 2
    return slots


@kernel
def pack(
    start: int,
    stop: int,
    bags: Bags,
    spaces: Spaces,
    distinct: Array,
    repeats: Array,
    starts: Array,
    inverse: Array,
    fields_out: Array,
    ids_out: Array,
    repeats_out: Array,
) -> None:
    """Join the spaces' lists, each at its place in `starts`, and renumber `inverse` to match."""
    for space in range(start, stop):
        first = position_of(bags, spaces.bounds[space] * bags.samples)
        field = spaces.numbers[spaces.bounds[space]]
        base = starts[space]
        for i in range(starts[space + 1] - base):
            source, target = np.uint64(first + i), np.uint64(base + i)
            fields_out[target], ids_out[target] = field, distinct[source]
            repeats_out[target] = repeats[source]
        places = inverse[first : position_of(bags, spaces.bounds[space + 1] * bags.samples)]
        for i in range(len(places)):
            places[i] += np.int32(base)
