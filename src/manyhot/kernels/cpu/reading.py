"""Find the row at each position of a batch, for a lookup that changes nothing and has no backward.

It needs no list of distinct IDs: an ID that repeats finds its slot in the cache.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import where
from manyhot.kernels.cpu.distinct import Bags, fill_block, position_of
from manyhot.kernels.cpu.index import NO_ROW, PADDING, locate

# The rows of a worker's scratch space.
_IDS, _FIELDS, _PLACES, _PENDING = range(4)
SCRATCH_ROWS = 4


@kernel
def find_each(
    start: int,
    stop: int,
    bags: Bags,
    numbers: Array,
    ids: Array,
    slots: Array,
    padding: Array,
    scratch: Array,
    rows: Array,
) -> None:
    """Write each position's row, NO_ROW or PADDING. Worker i has `scratch[i]`, and as many bags.

    `numbers` has the table's field for each of the bags'.
    """
    count = bags.samples * bags.fields
    for worker in range(start, stop):
        block, fields = scratch[worker, _IDS], scratch[worker, _FIELDS]
        places, pending = scratch[worker, _PLACES], scratch[worker, _PENDING]
        bag = count * worker // len(scratch)
        end = count * (worker + 1) // len(scratch)
        position = position_of(bags, bag)
        taken = 0
        while bag < end:
            field, sample = divmod(bag, bags.samples)
            first_bag = field * bags.samples
            samples = min(bags.samples, end - first_bag)
            filled, sample, taken = fill_block(bags, ids, field, sample, samples, taken, block)
            bag = first_bag + sample
            for i in range(filled):
                fields[i] = numbers[field]
            locate(slots, fields, block[:filled], places, pending)
            for i in range(filled):
                slot = slots[np.uint64(places[i])]
                row = where(slot["tag"] != 0, slot["row"], NO_ROW)
                is_padding = len(padding) > 0 and block[i] == padding[0]
                rows[np.uint64(position + i)] = PADDING if is_padding else row
            position += filled


@kernel
def tally(
    fields: Array,
    starts: Array,
    rows: Array,
    repeats: Array | None,
    first_new: int,
    known_fields: Array,
    totals: Array,
) -> None:
    """Add the occurrences of IDs, and those that found a row below `first_new`, to `totals`.

    The `rows` from `starts[i]` on are of `fields[i]`. `totals` has a pair for each known field.
    """
    for run in range(len(starts) - 1):
        lookups = 0
        hits = 0
        for i in range(np.uint64(starts[run]), np.uint64(starts[run + 1])):
            times = 1 if repeats is None else repeats[i]
            lookups += times * (rows[i] != PADDING)
            hits += times * ((rows[i] >= 0) & (rows[i] < first_new))
        place = np.searchsorted(known_fields, fields[run])
        totals[place, 0] += lookups
        totals[place, 1] += hits
