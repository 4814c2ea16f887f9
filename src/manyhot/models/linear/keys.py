"""The distinct IDs of some rows. Learning then works on a small array, which stays in the cache."""

import threading
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import prefetch
from manyhot.kernels.cpu.hashing import GOLDEN

_BLOCK = 512
_AHEAD = 16
# The slots for each feature. Most features repeat, so most slots stay empty.
_SLOTS_PER_FEATURE = 1.1
_FOUND = np.dtype([("key", "u8"), ("field", "i4"), ("repeats", "i4")])


@dataclass(frozen=True)
class Keys:
    """Distinct IDs, how often each occurs, and for each feature the place of its ID."""

    fields: Array
    ids: Array
    repeats: Array
    places: Array


class _Room(threading.local):
    """Each thread's working space. Fresh memory would cost the system more than the work."""

    def __init__(self) -> None:
        self.slots = np.empty(0, np.uint32)
        self.found = np.empty(0, _FOUND)
        self.block = np.empty((2, _BLOCK + _AHEAD), np.uint64)


_room = _Room()


def find_keys(batch: Batch) -> Keys:
    features = len(batch.ids)
    slots = int(features * _SLOTS_PER_FEATURE) + 1
    if len(_room.slots) < slots:
        _room.slots = np.empty(2 * slots, np.uint32)
        _room.found = np.empty(2 * slots, _FOUND)
    places = np.empty(features, np.int32)
    room = _room.slots[:slots], _room.found, _room.block
    count = _number_keys(batch.fields, batch.ids, *room, places)
    fields, ids, repeats = (np.empty(count, kind) for kind in ("i4", "i8", "i4"))
    _unpack(_room.found, fields, ids, repeats)
    return Keys(fields, ids, repeats, places)


@kernel
def _number_keys(
    fields: Array, ids: Array, slots: Array, found: Array, block: Array, places: Array
) -> int:
    """List the keys in order of first occurrence, and return their number.

    A key is an ID offset by its field. IDs are hashes, so that adds no collisions to speak of.
    """
    slots[:] = np.iinfo(np.uint32).max
    keys, homes = block[0], block[1]
    size = np.uint64(0)
    for first in range(0, len(ids), _BLOCK):
        length = min(_BLOCK, len(ids) - first)
        own_fields, own_ids, own_places = fields[first:], ids[first:], places[first:]
        for i in range(length):
            keys[i] = np.uint64(own_ids[i]) + np.uint64(own_fields[i]) * GOLDEN
            homes[i] = ((keys[i] * GOLDEN) >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(
                32
            )
        for i in range(np.uint64(length)):
            prefetch(slots, homes[i + np.uint64(_AHEAD)])
            key, slot = keys[i], homes[i]
            # Listing the key before knowing that it is new saves an unpredictable branch.
            spare = found[size]
            spare["key"], spare["field"], spare["repeats"] = key, own_fields[i], 0
            while True:
                place = min(np.uint64(slots[slot]), size)
                if found[place]["key"] == key:
                    break
                slot += np.uint64(1)
                if slot == np.uint64(len(slots)):
                    slot = np.uint64(0)
            slots[slot] = own_places[i] = place
            found[place]["repeats"] += 1
            size += np.uint64(place == size)
    return int(np.int64(size))


@kernel
def _unpack(found: Array, fields: Array, ids: Array, repeats: Array) -> None:
    for i in range(len(ids)):
        fields[i] = found[i]["field"]
        ids[i] = found[i]["key"] - np.uint64(found[i]["field"]) * GOLDEN
        repeats[i] = found[i]["repeats"]
