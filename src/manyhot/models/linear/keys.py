"""The distinct IDs of some rows. Learning then works on a small array, which stays in the cache."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.buffers import recycled
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import lowest_bit
from manyhot.kernels.cpu.hashing import GOLDEN, scale_down

_EMPTY = np.iinfo(np.uint32).max
_BLOCK = 512
# `_missed` marks the features of a group in the bits of one word.
_GROUP = 64
# The slots for each feature. Most features repeat, so most slots stay empty.
_SLOTS_PER_FEATURE = 1.1


@dataclass(frozen=True)
class FoundIds:
    """Distinct IDs, how often each occurs, and for each feature the place of its ID."""

    fields: Array
    ids: Array
    repeats: Array
    places: Array


class _ThreadBuffers(threading.local):
    """Each thread's working space. Fresh memory would cost the system more than the work."""

    def __init__(self) -> None:
        self.slots = np.empty(0, np.uint32)
        self.keys = np.empty(0, np.uint64)
        self.fields = np.empty(0, np.int32)
        self.block = np.empty((2, _BLOCK), np.uint64)


_buffers = _ThreadBuffers()


def find_keys(*batches: Batch) -> FoundIds:
    features = sum(len(batch.ids) for batch in batches)
    slots = int(features * _SLOTS_PER_FEATURE) + 1
    if len(_buffers.slots) < slots:
        _buffers.slots = np.empty(2 * slots, np.uint32)
        _buffers.keys = np.empty(2 * slots, np.uint64)
        _buffers.fields = np.empty(2 * slots, np.int32)
    places = recycled((features,), np.int32)
    found = _buffers.keys, _buffers.fields
    count = done = 0
    for batch in batches:
        given, own_places = (batch.fields, batch.ids), places[done:]
        count = _number_keys(
            *given, _buffers.slots[:slots], found, count, _buffers.block, own_places
        )
        done += len(batch.ids)
    keys = FoundIds(np.empty(count, "i4"), np.empty(count, "i8"), np.zeros(count, "i4"), places)
    _unpack(found, places, keys.fields, keys.ids, keys.repeats)
    return keys


@kernel
def _number_keys(
    fields: Array,
    ids: Array,
    slots: Array,
    found: tuple[Array, Array],
    count: int,
    block: Array,
    places: Array,
) -> int:
    """List the keys and their fields after the `count` so far, and return their number.

    A key is an ID offset by its field. IDs are hashes, so that adds no collisions to speak of.
    Most features are found at their first slot, which takes no branch. The rest go one by one.
    """
    if not count:
        slots[:] = _EMPTY
    found_keys, found_fields = found
    keys, homes = block[0], block[1]
    size = np.uint64(count)
    for first in range(0, len(ids), _BLOCK):
        length = min(_BLOCK, len(ids) - first)
        own_fields, own_ids, own_places = fields[first:], ids[first:], places[first:]
        for i in range(length):
            keys[i] = np.uint64(own_ids[i]) + np.uint64(own_fields[i]) * GOLDEN
            homes[i] = scale_down(keys[i] * GOLDEN, len(slots))
        for i in range(np.uint64(length)):
            own_places[i] = min(np.uint64(slots[homes[i]]), size)
        known = size
        for group in range(0, length, _GROUP):
            missed = _missed(keys[group:length], own_places[group:], found_keys, known)
            while missed:
                at = np.uint64(group + lowest_bit(missed))
                missed &= missed - np.uint64(1)
                # Listing the key before knowing that it is new saves an unpredictable branch.
                found_keys[size], found_fields[size] = keys[at], own_fields[at]
                place = own_places[at] = _place_of(keys[at], homes[at], slots, found_keys, size)
                size += np.uint64(place == size)
    return int(np.int64(size))


@inline
def _missed(keys: Array, places: Array, found_keys: Array, known: np.uint64) -> np.uint64:
    missed = np.uint64(0)
    for i in range(np.uint64(min(len(keys), _GROUP))):
        place = np.uint64(places[i])
        missed |= np.uint64((found_keys[place] != keys[i]) | (place == known)) << i
    return missed


@inline
def _place_of(key: int, slot: np.uint64, slots: Array, found_keys: Array, new: np.uint64) -> Any:
    """The key stands at `new`, where an empty slot leads."""
    while True:
        place = min(np.uint64(slots[slot]), new)
        if found_keys[place] == key:
            slots[slot] = place
            return place
        slot += np.uint64(1)
        if slot == np.uint64(len(slots)):
            slot = np.uint64(0)


@kernel
def _unpack(
    found: tuple[Array, Array], places: Array, fields: Array, ids: Array, repeats: Array
) -> None:
    found_keys, found_fields = found
    for i in range(len(ids)):
        fields[i] = found_fields[i]
        ids[i] = found_keys[i] - np.uint64(found_fields[i]) * GOLDEN
    for place in places:
        repeats[np.uint64(place)] += 1
