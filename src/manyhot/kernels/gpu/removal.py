"""Choose cold slots of an index, and take slots out of it in place."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.cpu import index as cpu
from manyhot.kernels.gpu.elementary import from_bits
from manyhot.kernels.gpu.jit import any_of, bits_of, blocks, kernel, own_items, run, tickets
from manyhot.kernels.gpu.slots import BLOCK, TAG, home, member, moved_on

_SCAN_BLOCK = 1024
_REMOVED = -1
_MAX_COUNT, _MAX_SEEN, _GIVEN = map(tl.constexpr, (cpu.MAX_COUNT, cpu.MAX_SEEN, cpu.GIVEN))
_GIVEN_WORTH, _FADING_STEPS = map(tl.constexpr, (cpu.GIVEN_WORTH, cpu.FADING_STEPS))


class ColdSlots(NamedTuple):
    """Slots in any order. `warmth` has the very numbers of the CPU's `list_warmth`."""

    places: Tensor
    warmth: Tensor


def list_cold(slots: Tensor, admitted: bool, step: int, warmest: float, most: int) -> ColdSlots:
    """The admitted or the waiting slots up to this warmth. There are at `most` so many."""
    places = slots.new_empty(most)
    warmth = slots.new_empty(most, dtype=torch.float64)
    listed = slots.new_zeros(1)
    terms = len(slots), int(admitted), step, bits_of(warmest)
    programs = blocks(len(slots), _SCAN_BLOCK)
    run(_list_cold, programs, slots, *terms, listed, places, warmth, _SCAN_BLOCK)
    count = int(listed)
    return ColdSlots(places[:count], warmth[:count])


def remove(slots: Tensor, places: Tensor) -> None:
    """Empty these distinct used slots, and move later ones back so that no search ends early.

    Runs of used slots have nothing to do with each other, and one thread mends each whole run.
    """
    is_first = torch.empty_like(places, dtype=torch.int8)
    slots.view(torch.int32)[:, TAG.value].index_fill_(0, places, _REMOVED)
    programs = blocks(len(places), BLOCK)
    for body in (_find_firsts, _close_gaps):
        run(body, programs, slots, len(slots), places, len(places), is_first, BLOCK)


@kernel("capacity", "admitted", "step", "warmest")
def _list_cold(
    slots: tl.tensor,
    capacity: tl.tensor,
    admitted: tl.tensor,
    step: tl.tensor,
    warmest: tl.tensor,
    listed: tl.tensor,
    places: tl.tensor,
    warmths: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    tag_and_row = tl.load(slots + i * 3 + 1, i < capacity, 0)
    count_and_step = tl.load(slots + i * 3 + 2, i < capacity, 0)
    count = count_and_step & _MAX_COUNT
    worth = (count & _MAX_SEEN) + tl.where(count >= _GIVEN, _GIVEN_WORTH, 0)
    age = (step - ((count_and_step >> 32) & _MAX_COUNT) + _FADING_STEPS).to(tl.float64)
    warmth = tl.maximum(worth, 1).to(tl.float64) / (age * age)
    is_of_kind = (tag_and_row != 0) & ((tag_and_row >= 0) == (admitted != 0))
    is_cold = is_of_kind & (warmth <= from_bits(warmest))
    ticket = tickets(listed, is_cold)
    tl.store(places + ticket, i, is_cold)
    tl.store(warmths + ticket, warmth, is_cold)


@kernel("capacity", "count")
def _find_firsts(
    slots: tl.tensor,
    capacity: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    is_first: tl.tensor,
    size: tl.constexpr,
) -> None:
    """Whether no earlier slot of its run is removed."""
    i = own_items(size)
    place = tl.load(places + i, i < count, 0)
    tag = (i < count).to(tl.int32)
    while any_of(tag > 0):
        place = tl.where(place > 0, place, capacity) - 1
        tag = tl.where(tag > 0, tl.load(member(slots, place, TAG), tag > 0, 0), tag)
    tl.store(is_first + i, (tag == 0).to(tl.int8), i < count)


@kernel("capacity", "count")
def _close_gaps(
    slots: tl.tensor,
    capacity: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    is_first: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    place = tl.load(places + i, i < count, 0)
    in_run = tl.load(is_first + i, i < count, 0) != 0
    while any_of(in_run):
        id_ = tl.load(slots + place * 3, in_run, 0)
        tag_and_row = tl.load(slots + place * 3 + 1, in_run, 0)
        count_and_step = tl.load(slots + place * 3 + 2, in_run, 0)
        tag = tag_and_row.to(tl.int32)
        target = tl.where(tag > 0, home(tag - 1, id_, capacity), place)
        searching = target != place
        while any_of(searching):
            searching &= tl.load(member(slots, target, TAG), searching, 0) != 0
            target = moved_on(target, capacity, searching)
            searching &= target != place
        moves = target != place
        tl.store(slots + target * 3, id_, moves)
        tl.store(slots + target * 3 + 1, tag_and_row, moves)
        tl.store(slots + target * 3 + 2, count_and_step, moves)
        for word in tl.static_range(3):
            tl.store(slots + place * 3 + word, 0, moves | (tag < 0))
        # The next round reads what this one wrote, and the compiler may give it to another thread.
        tl.debug_barrier()
        in_run &= tag != 0
        place = moved_on(place, capacity, in_run)
