"""A hash index from (field, ID) to a row number, in the CPU's slots of three 64-bit words.

Inserting is free of races by construction, since no launch both searches and inserts. `touch`
searches for distinct IDs. `claim` gives a slot to each of those that have none: it compares no
keys, and takes the first slot whose tag it can swap from zero. `admit` then searches again.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.cpu import index as cpu
from manyhot.kernels.gpu.distinct import SortedIds
from manyhot.kernels.gpu.elementary import from_bits, write
from manyhot.kernels.gpu.hashing import GOLDEN, combine, mix, scale_down, unsigned
from manyhot.kernels.gpu.jit import bits_of, blocks, inline, kernel, own_items, run
from manyhot.kernels.gpu.pooling import Source
from manyhot.kernels.gpu.segments import Tile, map_entries

WORDS = 3
# A slot's last four members, as places among its six 32-bit halves.
TAG, ROW, SEEN, STEP = range(2, 6)
# What `touch` finds that an ID needs, as bits.
NEEDS_SLOT, NEEDS_ROW = 1, 2
# A block with fewer IDs than threads would have several threads work on one ID.
_BLOCK = 256

_TAG, _ROW, _SEEN, _STEP = map(tl.constexpr, (TAG, ROW, SEEN, STEP))
_NO_ROW, _PADDING, _MAX_COUNT = map(tl.constexpr, (cpu.NO_ROW, cpu.PADDING, cpu.MAX_COUNT))
_MAX_SEEN = tl.constexpr(cpu.MAX_SEEN)
_NEEDS_SLOT, _NEEDS_ROW = map(tl.constexpr, (NEEDS_SLOT, NEEDS_ROW))
_READ, _COUNT = map(tl.constexpr, (cpu.READ, cpu.COUNT))
_PER_DEVIATION = tl.constexpr(cpu.PER_DEVIATION)


class Admission(NamedTuple):
    """The count at which an ID may enter, and its chance at each occurrence, with its draw."""

    min_count: int
    probability: float = 1.0
    seed: int = 0
    lookup: int = 0


def find(
    slots: Tensor, fields: Tensor, ids: Tensor, padding_id: int | None, *, places: bool = False
) -> Tensor:
    """Each ID's row, NO_ROW or PADDING; or with `places` its slot, and -1 without one."""
    out = torch.empty_like(ids)
    count = len(ids)
    grid = blocks(count, _BLOCK)
    run(_find, grid, slots, len(slots), fields, ids, count, padding_id, out, places, _BLOCK)
    return out


def touch(
    slots: Tensor,
    distinct: SortedIds,
    repeats: Tensor,
    padding_id: int | None,
    action: int,
    step: int,
    admission: Admission,
) -> tuple[Tensor, Tensor, Tensor]:
    """Look distinct IDs up, and count those that need no new slot or row.

    Returns each ID's row and needs, and four totals: the IDs in use, those that need a slot,
    those that need a row, and those that stay without one.
    """
    rows = torch.empty_like(distinct.ids)
    needs = torch.empty_like(distinct.fields)
    totals = rows.new_zeros(4)
    run(
        _touch,
        blocks(len(rows), _BLOCK),
        slots,
        len(slots),
        distinct.fields,
        distinct.ids,
        repeats,
        distinct.in_use,
        padding_id,
        rows,
        needs,
        totals,
        step,
        admission.min_count,
        bits_of(admission.probability),
        _signed(admission.seed),
        admission.lookup,
        action,
        admission.probability < 1,
        _BLOCK,
        # Without fused multiply-adds, the chance has the CPU's bits.
        enable_fp_fusion=False,
    )
    return rows, needs, totals


def claim(slots: Tensor, fields: Tensor, ids: Tensor, needs: Tensor) -> None:
    """Give each ID that needs one a slot, without a row. The index must have the room."""
    run(_claim, blocks(len(ids), _BLOCK), slots, len(slots), fields, ids, needs, len(ids), _BLOCK)


def admit(
    slots: Tensor,
    fields: Tensor,
    ids: Tensor,
    repeats: Tensor,
    needs: Tensor,
    step: int,
    first_row: int,
    rows: Tensor,
) -> None:
    """Count the IDs that `touch` left, and number their new rows from `first_row` on."""
    entered = (needs >= NEEDS_ROW).cumsum(0)
    run(
        _admit,
        blocks(len(rows), _BLOCK),
        slots,
        len(slots),
        fields,
        ids,
        repeats,
        needs,
        entered,
        rows,
        len(rows),
        step,
        first_row,
        _BLOCK,
    )


def place_all(source: Tensor, slots: Tensor) -> None:
    """Copy the used slots of `source`, whose IDs must be distinct and not in `slots` yet."""
    run(_place_all, blocks(len(source), _BLOCK), source, len(source), slots, len(slots), _BLOCK)


def draw_rows(
    target: Source,
    fields: Tensor,
    ids: Tensor,
    template: Tensor,
    drawn: int,
    seed: int,
    std: float,
) -> None:
    """Fill new rows: `drawn` columns with the CPU's very draws, and the rest from `template`."""
    arguments = *target, fields, ids, template, drawn, _signed(~seed), bits_of(std)
    shape = template.expand(len(ids), -1)
    map_entries(_draw, arguments, None, shape, keep=False, enable_fp_fusion=False)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@inline
def _member(slots: tl.tensor, place: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return slots.to(tl.pointer_type(tl.int32)) + (place * 6 + half)


@inline
def _home(field: tl.tensor, id_: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    bits = mix(unsigned(id_) + unsigned(field) * GOLDEN)
    return scale_down(bits, capacity)


@inline
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) != 0


@inline
def _probe(
    slots: tl.tensor, capacity: tl.tensor, field: tl.tensor, id_: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Each ID's place, and whether it is there."""
    place = _home(field, id_, capacity)
    searching = live
    found = live & ~live
    while _any(searching):
        tag = tl.load(_member(slots, place, _TAG), searching, 0)
        found |= (tag == field + 1) & (tl.load(slots + place * 3, searching, 0) == id_)
        searching &= (tag != 0) & ~found
        place = tl.where(searching, tl.where(place + 1 < capacity, place + 1, 0), place)
    return place, found


@inline
def _take_slot(
    slots: tl.tensor, capacity: tl.tensor, field: tl.tensor, id_: tl.tensor, live: tl.tensor
) -> tl.tensor:
    # The swap has no mask. Idle lanes swap zero for zero, and spread out so as not to queue.
    idle_place = own_items(live.shape[0]) % capacity
    place = tl.where(live, _home(field, id_, capacity), idle_place)
    searching = live
    while _any(searching):
        tag = tl.where(searching, field + 1, 0)
        searching &= tl.atomic_cas(_member(slots, place, _TAG), tag * 0, tag, sem="relaxed") != 0
        place = tl.where(searching, tl.where(place + 1 < capacity, place + 1, 0), place)
    tl.store(slots + place * 3, id_, live)
    return place


@inline
def _count_after(
    slots: tl.tensor, place: tl.tensor, repeats: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    count = tl.load(_member(slots, place, _SEEN), mask, 0).to(tl.int64) & _MAX_COUNT
    return tl.minimum(count + repeats, count | _MAX_SEEN)


@inline
def _mark_seen(
    slots: tl.tensor, place: tl.tensor, count: tl.tensor, step: tl.tensor, mask: tl.tensor
) -> None:
    word = count | (tl.cast(step, tl.int64) << 32)
    tl.store(slots + place * 3 + 2, word, mask)


@kernel("capacity", "count", "padding_id")
def _find(
    slots: tl.tensor,
    capacity: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    padding_id: tl.tensor,
    out: tl.tensor,
    places: tl.constexpr,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    live = i < count
    id_ = tl.load(ids + i, live, 0)
    place, found = _probe(slots, capacity, tl.load(fields + i, live, 0), id_, live)
    if places:
        result = tl.where(found, place, -1)
    else:
        result = tl.load(_member(slots, place, _ROW), found, _NO_ROW)
    if padding_id is not None:
        result = tl.where(id_ == padding_id, _PADDING, result)
    tl.store(out + i, result, live)


@kernel("capacity", "padding_id", "step", "min_count", "probability", "seed", "lookup")
def _touch(
    slots: tl.tensor,
    capacity: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    repeats: tl.tensor,
    in_use: tl.tensor,
    padding_id: tl.tensor,
    rows: tl.tensor,
    needs: tl.tensor,
    totals: tl.tensor,
    step: tl.tensor,
    min_count: tl.tensor,
    probability: tl.tensor,
    seed: tl.tensor,
    lookup: tl.tensor,
    action: tl.constexpr,
    draws: tl.constexpr,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    live = i < tl.load(in_use)
    field, id_ = tl.load(fields + i, live, 0), tl.load(ids + i, live, 0)
    wanted = live if padding_id is None else live & (id_ != padding_id)
    place, found = _probe(slots, capacity, field, id_, wanted)
    row = tl.load(_member(slots, place, _ROW), found, _NO_ROW)
    needs_slot, needs_row = live & ~live, live & ~live
    if action >= _COUNT:
        times = tl.load(repeats + i, live, 0)
        count = _count_after(slots, place, times, found)
        enters = wanted & (row < 0) & (count >= min_count)
        needs_slot, needs_row = wanted & ~found, enters
        if draws:
            draw = combine(combine(combine(mix(unsigned(seed)), field), id_), lookup)
            lucky = (draw >> 11).to(tl.float64) * 2.0**-53 < _chance(from_bits(probability), times)
            needs_slot, needs_row = needs_slot & lucky, needs_row & lucky
        if action == _COUNT:
            _mark_seen(slots, place, count, step, found & ~enters)
    elif action != _READ:
        tl.store(_member(slots, place, _STEP), tl.cast(step, tl.int32), found)
    tl.store(rows + i, tl.where(wanted, row, _PADDING), live)
    tl.store(
        needs + i, needs_slot.to(tl.int32) * _NEEDS_SLOT + needs_row.to(tl.int32) * _NEEDS_ROW, live
    )
    _tally(totals, live)
    _tally(totals + 1, needs_slot)
    _tally(totals + 2, needs_row)
    _tally(totals + 3, live & (row < 0) & ~needs_row)


@inline
def _chance(probability: tl.tensor, times: tl.tensor) -> tl.tensor:
    """1 - (1 - probability) ** times, by squaring, as on the CPU."""
    factor = 1 - probability
    miss = tl.full(times.shape, 1, tl.float64)
    while _any(times != 0):
        miss = tl.where((times & 1) != 0, miss * factor, miss)
        times = times >> 1
        factor = factor * factor
    return 1 - miss


@inline
def _tally(total: tl.tensor, flags: tl.tensor) -> None:
    number = tl.sum(flags.to(tl.int32), 0)
    tl.atomic_add(total, number.to(tl.int64), number != 0, sem="relaxed")


@kernel("capacity", "count")
def _claim(
    slots: tl.tensor,
    capacity: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    needs: tl.tensor,
    count: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    live = (tl.load(needs + i, i < count, 0) & _NEEDS_SLOT) != 0
    field, id_ = tl.load(fields + i, live, 0), tl.load(ids + i, live, 0)
    tl.store(_member(slots, _take_slot(slots, capacity, field, id_, live), _ROW), _NO_ROW, live)


@kernel("capacity", "count", "step", "first_row")
def _admit(
    slots: tl.tensor,
    capacity: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    repeats: tl.tensor,
    needs: tl.tensor,
    entered: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    first_row: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    need = tl.load(needs + i, i < count, 0)
    live = need != 0
    enters = (need & _NEEDS_ROW) != 0
    place, _ = _probe(
        slots, capacity, tl.load(fields + i, live, 0), tl.load(ids + i, live, 0), live
    )
    seen = _count_after(slots, place, tl.load(repeats + i, live, 0), live)
    _mark_seen(slots, place, seen, step, live)
    row = tl.load(entered + i, enters, 0) - 1 + first_row
    tl.store(_member(slots, place, _ROW), row.to(tl.int32), enters)
    tl.store(rows + i, row, enters)


@kernel("count", "capacity")
def _place_all(
    source: tl.tensor, count: tl.tensor, slots: tl.tensor, capacity: tl.tensor, size: tl.constexpr
) -> None:
    i = own_items(size)
    tag = tl.load(_member(source, i, _TAG), i < count, 0)
    live = tag != 0
    place = _take_slot(slots, capacity, tag - 1, tl.load(source + i * 3, live, 0), live)
    tl.store(_member(slots, place, _ROW), tl.load(_member(source, i, _ROW), live, 0), live)
    tl.store(slots + place * 3 + 2, tl.load(source + i * 3 + 2, live, 0), live)


@inline
def _draw(
    at: Tile,
    memory: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    template: tl.tensor,
    drawn: tl.tensor,
    seed: tl.tensor,
    std: tl.tensor,
) -> tl.tensor:
    state = combine(mix(unsigned(seed)), tl.load(fields + at.entry, at.live, 0))
    state = combine(state, tl.load(ids + at.entry, at.live, 0))
    draw = (from_bits(std) * _normal(combine(state, at.column))).to(template.dtype.element_ty)
    value = tl.where(at.column < drawn, draw, tl.load(template + at.column, at.mask, 0))
    write(memory + tl.load(places + at.entry, at.live, 0) * stride + at.column, value, at.mask)
    return value


@inline
def _normal(bits: tl.tensor) -> tl.tensor:
    """The heads among 32 coins, smoothed by two uniform numbers: the CPU's kernel explains."""
    coins = (bits >> 32).to(tl.uint32)
    coins -= (coins >> 1) & 0x55555555
    coins = (coins & 0x33333333) + ((coins >> 2) & 0x33333333)
    coins = (coins + (coins >> 4)) & 0x0F0F0F0F
    heads = (coins * 0x01010101 >> 8) & 0xFF0000
    low = bits.to(tl.uint32)
    total = (heads + (low & 0xFFFF) + (low >> 16)).to(tl.int32)
    x = (total - (17 * 65536 - 1)).to(tl.float64) * _PER_DEVIATION
    return x * (0.9925 + 0.0025 * x * x)
