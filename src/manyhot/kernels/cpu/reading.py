"""Find the row at each position of a batch, for a lookup that changes nothing and has no backward.

It needs no list of distinct IDs: an ID that repeats finds its slot in the cache.
"""

from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bitmask, load, lowest_bit, prefetch, where
from manyhot.kernels.cpu.distinct import Bags, fill_block, position_of
from manyhot.kernels.cpu.index import NO_ROW, PADDING, home, probe

# The rows of a worker's scratch space, and their length.
_IDS, _PLACES, _PENDING = range(3)
SCRATCH_SHAPE = 3, 2048
_AHEAD = 40
# A slot is three words: its ID, then its tag below its row, and then its count and step.
_WORDS = 3
_TAG_BITS = 2**32 - 1
# Most IDs lie in the first few slots from their home. One that does not may be far on. A window of
# words covers that many slots, and has their IDs in the lanes of these bits.
_FIRST_SLOTS, _FIRST_WORDS, _FIRST_IDS = 3, 8, 0b1001001
_LATER_SLOTS, _LATER_WORDS, _LATER_IDS = 5, 16, 0b1001001001001


@kernel
def find_each(
    start: int,
    stop: int,
    bags: Bags,
    numbers: Array,
    ids: Array,
    slots: Array,
    words: Array,
    padding: Array,
    scratch: Array,
    rows: Array,
) -> None:
    """Write each position's row, NO_ROW or PADDING. Worker i has `scratch[i]`, and as many bags.

    `numbers` has the table's field for each of the bags'. `words` is the slots as int64.
    """
    count = bags.samples * bags.fields
    for worker in range(start, stop):
        block = scratch[worker, _IDS]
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
            found = rows[position : position + filled]
            _find_block(slots, words, numbers[field], block, places, pending, found)
            for i in range(filled if len(padding) else 0):
                found[i] = PADDING if block[i] == padding[0] else found[i]
            position += filled


@inline
def _find_block(
    slots: Array, words: Array, field: int, ids: Array, places: Array, pending: Array, rows: Array
) -> None:
    """Each round compares several slots at once for every ID that is still unsettled.

    So no branch depends on a slot, and the cache misses of many IDs overlap.
    """
    size = len(rows)
    # From here on a vector would reach past the last slot.
    near_end = len(slots) - _LATER_SLOTS
    for i in range(size):
        places[i] = home(field, ids[i], len(slots))
    for i in range(min(size, _AHEAD)):
        _prefetch_slots(words, places[i])

    count = 0
    for i in range(size):
        _prefetch_slots(words, places[np.uint64(min(i + _AHEAD, size - 1))])
        place = places[i]
        if place >= near_end:
            rows[i] = _probed_row(slots, place, field, ids[i])
            continue
        window = load(words, place * _WORDS, _FIRST_WORDS)
        rows[i], goes_on = _compare(words, place, window, _FIRST_IDS, field, ids[i])
        pending[np.uint64(count)] = i
        count += goes_on

    passed = _FIRST_SLOTS
    while count:
        for turn in range(count):
            first = (places[np.uint64(pending[turn])] + passed) * _WORDS
            prefetch(words, first + _FIRST_WORDS - 1)
            prefetch(words, first + _LATER_WORDS - 1)
        unsettled = 0
        for turn in range(count):
            waiting = np.uint64(pending[turn])
            place = places[waiting] + passed
            if place >= near_end:
                rows[waiting] = _probed_row(slots, place, field, ids[waiting])
                continue
            window = load(words, place * _WORDS, _LATER_WORDS)
            rows[waiting], goes_on = _compare(words, place, window, _LATER_IDS, field, ids[waiting])
            pending[np.uint64(unsettled)] = waiting
            unsettled += goes_on
        count = unsettled
        passed += _LATER_SLOTS


@inline
def _prefetch_slots(words: Array, place: int) -> None:
    prefetch(words, place * _WORDS)
    prefetch(words, place * _WORDS + _FIRST_WORDS - 1)


@inline
def _compare(
    words: Array, place: int, window: Any, id_lanes: int, field: int, id_: int
) -> tuple[int, bool]:
    """The ID's row if it is in this window, or NO_ROW; and whether it may be further on."""
    tags = window & _TAG_BITS
    in_field = bitmask(tags == field + 1) >> np.uint64(1)
    matches = bitmask(window == id_) & in_field & np.uint64(id_lanes)
    empties = (bitmask(tags == 0) >> np.uint64(1)) & np.uint64(id_lanes)
    lane = lowest_bit(where(matches != 0, matches, np.uint64(1)))
    row = words[np.uint64(place * _WORDS + lane + 1)] >> 32
    return where(matches != 0, row, NO_ROW), (matches | empties) == 0


@inline
def _probed_row(slots: Array, place: int, field: int, id_: int) -> int:
    slot = slots[probe(slots, place, field, id_)]
    return int(slot["row"]) if slot["tag"] else NO_ROW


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
