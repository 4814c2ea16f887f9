"""A hash index from (field, ID) to a row number, in the CPU's slots of three 64-bit words."""

import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.hashing import key_bits, scale_down
from manyhot.kernels.gpu.jit import any_of, blocks, inline, kernel, own_items, run

WORDS = 3
# A slot's last four members, as places among its six 32-bit halves.
TAG, ROW, SEEN, STEP = map(tl.constexpr, range(2, 6))
# A block with fewer IDs than threads would have several threads work on one ID.
BLOCK = 128


def place_all(source: Tensor, slots: Tensor) -> None:
    """Copy the used slots of `source`, whose IDs must be distinct and not in `slots` yet."""
    run(_place_all, blocks(len(source), BLOCK), source, len(source), slots, len(slots), BLOCK)


@inline
def member(slots: tl.tensor, place: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return slots.to(tl.pointer_type(tl.int32)) + (place * 6 + half)


@inline
def home(field: tl.tensor, id_: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return scale_down(key_bits(field, id_), capacity)


@inline
def moved_on(place: tl.tensor, capacity: tl.tensor, moving: tl.tensor) -> tl.tensor:
    return tl.where(moving, tl.where(place + 1 < capacity, place + 1, 0), place)


@inline
def probe(
    slots: tl.tensor, capacity: tl.tensor, field: tl.tensor, id_: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Each ID's place, or the empty one at which its search ended, and whether it is there."""
    place = home(field, id_, capacity)
    searching = live
    found = live & ~live
    while any_of(searching):
        tag = tl.load(member(slots, place, TAG), searching, 0)
        found |= searching & (tag == field + 1) & (tl.load(slots + place * 3, searching, 0) == id_)
        searching &= (tag != 0) & ~found
        place = moved_on(place, capacity, searching)
    return place, found


@inline
def take_slot(
    slots: tl.tensor,
    capacity: tl.tensor,
    start: tl.tensor,
    tag: tl.tensor,
    id_: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """The first slot from `start` on whose tag it can swap from zero. It compares no keys."""
    # The swap has no mask. Idle lanes swap zero for zero, and spread out so as not to queue.
    idle_place = own_items(live.shape[0]) % capacity
    place = tl.where(live, start, idle_place)
    searching = live
    while any_of(searching):
        new = tl.where(searching, tag, 0)
        searching &= tl.atomic_cas(member(slots, place, TAG), new * 0, new, sem="relaxed") != 0
        place = moved_on(place, capacity, searching)
    tl.store(slots + place * 3, id_, live)
    return place


@kernel("count", "capacity")
def _place_all(
    source: tl.tensor, count: tl.tensor, slots: tl.tensor, capacity: tl.tensor, size: tl.constexpr
) -> None:
    i = own_items(size)
    tag = tl.load(member(source, i, TAG), i < count, 0)
    live = tag != 0
    id_ = tl.load(source + i * 3, live, 0)
    place = take_slot(slots, capacity, home(tag - 1, id_, capacity), tag, id_, live)
    tl.store(member(slots, place, ROW), tl.load(member(source, i, ROW), live, 0), live)
    tl.store(slots + place * 3 + 2, tl.load(source + i * 3 + 2, live, 0), live)
