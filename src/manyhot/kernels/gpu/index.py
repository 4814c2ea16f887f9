"""Look a batch up in a table's index, and admit its new IDs, all without the host.

Kernels find a table's sizes, clock and index through its *header*, a few words on the device. So
the launches that a CUDA graph has captured stay right as the table ages and grows.

`_touch` searches and inserts at once. That is free of races because it sees each key only once,
and because a new slot gets its tag negated, which matches no search, until `_finish` turns it.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.cpu import index as cpu
from manyhot.kernels.gpu.distinct import COUNTERS, Distinct
from manyhot.kernels.gpu.elementary import from_bits, write
from manyhot.kernels.gpu.embedding import Paging, place_of
from manyhot.kernels.gpu.hashing import combine, mix, unsigned
from manyhot.kernels.gpu.jit import (
    any_of,
    bits_of,
    blocks,
    inline,
    kernel,
    own_items,
    run,
    tickets,
)
from manyhot.kernels.gpu.keys import VARYING, Keys, Tally, add_to_tally, key_at, tally_arguments
from manyhot.kernels.gpu.slots import BLOCK, ROW, SEEN, TAG, member, probe, take_slot

# The words of a header. REFUSED is set when an ID finds no room, and at any use once it is CLOSED.
SLOTS_USED, ROWS_USED, REFUSED, CLOCK, LOOKUPS, SEED = map(tl.constexpr, range(6))
ADDRESS, CAPACITY, MOST_SLOTS, MOST_ROWS, CLOSED = map(tl.constexpr, range(6, 11))
# These last words stay zero, to serve a closed header as an empty index.
EMPTY_SLOT, HEADER_WORDS = 11, 14
# The first of a lookup's `counters`: how many IDs asked for a slot or a row, and what the header
# said before. `sums.py` has the rest.
_NEW_SLOTS, _NEW_ROWS, _OLD_SLOTS, _OLD_ROWS, _OLD_LOOKUPS, _TOUCHED = map(tl.constexpr, range(6))
# What `find` can give.
ROWS, SLOTS, COUNTS = map(tl.constexpr, range(3))

_FINISH_BLOCK = 256
_DRAWN_AT_ONCE = 512
_NO_ROW, _PADDING, _MAX_COUNT = map(tl.constexpr, (cpu.NO_ROW, cpu.PADDING, cpu.MAX_COUNT))
_MAX_SEEN = tl.constexpr(cpu.MAX_SEEN)
_PER_DEVIATION = tl.constexpr(cpu.PER_DEVIATION)


class Visit(NamedTuple):
    """What a lookup does to its IDs, and whether it `advances` the table's count of lookups.

    If it `admits`, an ID may enter at `min_count`, with this `probability` at each occurrence.
    """

    marks: bool = False
    admits: bool = False
    counts: bool = False
    advances: bool = False
    min_count: int = 0
    probability: float = 1.0


class NewRow(NamedTuple):
    """How a row starts: `width` weights drawn with `std`, and cells from `first` on of `template`.

    `memory` and `weights` are address zero, in the types of the cells and of the weights.
    """

    memory: Tensor
    weights: Tensor
    template: Tensor
    std: float
    width: int
    first: int


def find(
    header: Tensor,
    keys: Keys,
    paging: Paging | None,
    tally: Tally | None = None,
    *,
    gives: tl.constexpr = ROWS,
) -> Tensor:
    """Each ID's row, or with `paging` that row's place; or else NO_ROW or PADDING.

    It `gives` instead each ID's place in the index, if it has one, or its occurrences.
    """
    out = torch.empty_like(keys.ids)
    count = out.shape[0]
    arguments = header, *keys, count, paging and (*paging,), *tally_arguments(tally), out
    run(_find, blocks(count, BLOCK), *arguments, gives.value, BLOCK)
    return out


def look_up(
    header: Tensor,
    distinct: Distinct,
    repeats: Tensor,
    visit: Visit,
    paging: Paging,
    new_row: NewRow,
    tally: Tally | None,
) -> tuple[Tensor, Tensor]:
    """The row at each leader, with NO_ROW elsewhere, and the place of each position's row.

    `repeats` has each leader's occurrences. An ID that finds no room stays without a row.
    """
    fields, ids, leaders, counts, counters = distinct
    count = ids.shape[0]
    rows = torch.empty_like(ids)
    places = torch.empty_like(ids)
    shared = header, fields, ids, count, counters, rows
    cells = new_row.template.shape[0]
    columns = lanes_for(max(new_row.width, cells - new_row.first), _DRAWN_AT_ONCE)

    def finish() -> None:
        run(
            _finish,
            blocks(count, _FINISH_BLOCK) or 1,
            *shared,
            leaders,
            places,
            (*paging,),
            new_row.memory,
            new_row.weights,
            new_row.template,
            bits_of(new_row.std),
            int(visit.advances),
            new_row.width,
            new_row.first,
            cells,
            _DRAWN_AT_ONCE // columns,
            columns,
            _FINISH_BLOCK,
            # Without fused multiply-adds, the draws have the CPU's bits.
            enable_fp_fusion=False,
        )

    try:
        run(
            _touch,
            blocks(count, BLOCK) or 1,
            *shared,
            counts,
            repeats,
            *tally_arguments(tally),
            visit.min_count,
            bits_of(visit.probability),
            visit.marks,
            visit.admits,
            visit.counts,
            visit.probability < 1,
            BLOCK,
            enable_fp_fusion=False,
        )
        finish()
    except BaseException:
        # Ctrl-C between the launches must not leave half-made rows. A second finish does no harm.
        finish()
        raise
    return rows, places


@inline
def _index_of(header: tl.tensor) -> tl.tensor:
    tl.store(header + REFUSED, 1, tl.load(header + CLOSED) != 0)
    return tl.load(header + ADDRESS).to(tl.pointer_type(tl.int64)), tl.load(header + CAPACITY)


@kernel(*VARYING, "count", "stripes", "known")
def _find(
    header: tl.tensor,
    ids: tl.tensor,
    bags: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    numbers: tl.tensor,
    padding_id: tl.tensor,
    count: tl.tensor,
    paging: tl.tuple,
    known_fields: tl.tensor,
    tally: tl.tensor,
    stripes: tl.tensor,
    known: tl.tensor,
    out: tl.tensor,
    gives: tl.constexpr,
    size: tl.constexpr,
) -> None:
    slots, capacity = _index_of(header)
    i = own_items(size)
    field, id_, wanted = key_at(
        i, i < count, ids, bags, offsets, length, stride, columns, numbers, padding_id
    )
    place, found = probe(slots, capacity, field, id_, wanted)
    if gives == SLOTS:
        result = tl.where(found, place, -1)
    elif gives == COUNTS:
        result = tl.load(member(slots, place, SEEN), found, 0).to(tl.int64) & _MAX_SEEN
    else:
        result = tl.load(member(slots, place, ROW), found, _NO_ROW).to(tl.int64)
    add_to_tally(i, field, result >= 0, wanted, wanted, known_fields, tally, stripes, known)
    if paging is not None:
        result = place_of(result, *paging)
    tl.store(out + i, tl.where(wanted, result, _PADDING), i < count)


@kernel("count", "stripes", "known", "min_count", "probability")
def _touch(
    header: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    counters: tl.tensor,
    rows: tl.tensor,
    occurrences: tl.tensor,
    repeats: tl.tensor,
    known_fields: tl.tensor,
    tally: tl.tensor,
    stripes: tl.tensor,
    known: tl.tensor,
    min_count: tl.tensor,
    probability: tl.tensor,
    marks: tl.constexpr,
    admits: tl.constexpr,
    counts: tl.constexpr,
    draws: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Find, count and admit each distinct key.

    It changes no size in the header, so all programs number their new rows from one start.
    """
    slots, capacity = _index_of(header)
    # Where the set's cells were: the new slots' places, and from `count` on the new rows' leaders.
    news = counters + COUNTERS
    old_slots = tl.load(header + SLOTS_USED)
    old_rows = tl.load(header + ROWS_USED)
    lookup = tl.load(header + LOOKUPS)
    if tl.program_id(0) == 0:
        tl.store(counters + _OLD_SLOTS, old_slots)
        tl.store(counters + _OLD_ROWS, old_rows)
        tl.store(counters + _OLD_LOOKUPS, lookup)
        tl.store(counters + _TOUCHED, 1)

    i = own_items(size)
    live = tl.load(occurrences + i, i < count, 0) > 0
    field = tl.load(fields + i, i < count, 0)
    id_ = tl.load(ids + i, i < count, 0)
    times = tl.load(repeats + i, i < count, 0).to(tl.int64)
    place, found = probe(slots, capacity, field, id_, live)
    row = tl.load(member(slots, place, ROW), found, _NO_ROW)
    add_to_tally(i, field, row >= 0, times, live, known_fields, tally, stripes, known)
    seen = tl.load(member(slots, place, SEEN), found, 0).to(tl.int64) & _MAX_COUNT
    if counts:
        seen = tl.minimum(seen + times, seen | _MAX_SEEN)

    enters = live & ~live
    if admits:
        enters = live & (row < 0) & (seen >= min_count)
        if draws:
            draw = combine(combine(mix(unsigned(tl.load(header + SEED))), field), id_)
            share = (combine(draw, lookup) >> 11).to(tl.float64) * 2.0**-53
            live &= ~enters | (share < _chance(from_bits(probability), times))
        is_new = live & ~found
        if any_of(is_new):
            ticket = tickets(counters + _NEW_SLOTS, is_new)
            is_new &= old_slots + ticket < tl.load(header + MOST_SLOTS)
            place = tl.where(
                is_new, take_slot(slots, capacity, place, -1 - field, id_, is_new), place
            )
            tl.store(news + ticket, place, is_new)
        found = live & (found | is_new)
        enters &= found
        if any_of(enters):
            ticket = tickets(counters + _NEW_ROWS, enters)
            enters &= old_rows + ticket < tl.load(header + MOST_ROWS)
            row = tl.where(enters, (old_rows + ticket).to(tl.int32), row)
            tl.store(news + count + ticket, i, enters)
        tl.store(member(slots, place, ROW), row, is_new | enters)
        enters |= is_new
    if marks or admits:
        word = seen | (tl.load(header + CLOCK) << 32)
        tl.store(slots + place * 3 + 2, word, found if marks else enters)
    tl.store(rows + i, row, i < count)


@inline
def _chance(probability: tl.tensor, times: tl.tensor) -> tl.tensor:
    """1 - (1 - probability) ** times, by squaring, as on the CPU."""
    factor = 1 - probability
    miss = tl.full(times.shape, 1, tl.float64)
    while any_of(times != 0):
        miss = tl.where((times & 1) != 0, miss * factor, miss)
        times = times >> 1
        factor = factor * factor
    return 1 - miss


@kernel("count", "std", "advance")
def _finish(
    header: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    counters: tl.tensor,
    rows: tl.tensor,
    leaders: tl.tensor,
    places: tl.tensor,
    paging: tl.tuple,
    memory: tl.tensor,
    weights: tl.tensor,
    template: tl.tensor,
    std: tl.tensor,
    advance: tl.tensor,
    width: tl.constexpr,
    first: tl.constexpr,
    cells: tl.constexpr,
    height: tl.constexpr,
    columns: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Place each position's row, open the new slots, fill the new rows, and enter the sizes."""
    is_touched = tl.load(counters + _TOUCHED) != 0
    i = own_items(size)
    leader = tl.load(leaders + i, i < count, 0).to(tl.int32)
    row = tl.load(rows + leader, is_touched & (i < count) & (leader < count), _PADDING)
    tl.store(places + i, place_of(row, *paging), i < count)

    news = counters + COUNTERS
    old_slots = tl.load(counters + _OLD_SLOTS)
    old_rows = tl.load(counters + _OLD_ROWS)
    asked_slots = tl.load(counters + _NEW_SLOTS)
    asked_rows = tl.load(counters + _NEW_ROWS)
    new_slots = tl.minimum(asked_slots, tl.load(header + MOST_SLOTS) - old_slots)
    new_rows = tl.minimum(asked_rows, tl.load(header + MOST_ROWS) - old_rows)
    if is_touched & (tl.program_id(0) == 0):
        tl.store(header + SLOTS_USED, old_slots + new_slots)
        tl.store(header + ROWS_USED, old_rows + new_rows)
        tl.store(header + LOOKUPS, tl.load(counters + _OLD_LOOKUPS) + advance)
        tl.store(header + REFUSED, 1, (new_slots < asked_slots) | (new_rows < asked_rows))

    slots = tl.load(header + ADDRESS).to(tl.pointer_type(tl.int64))
    tag = member(slots, tl.load(news + i, i < new_slots, 0), TAG)
    tl.store(tag, tl.abs(tl.load(tag, i < new_slots, 0)), i < new_slots)

    done = tl.program_id(0).to(tl.int64) * height
    while done < new_rows:
        number = done + tl.arange(0, height)[:, None]
        live = number < new_rows
        owner = tl.load(news + count + number, live, 0)
        state = combine(mix(unsigned(~tl.load(header + SEED))), tl.load(fields + owner, live, 0))
        state = combine(state, tl.load(ids + owner, live, 0))
        start = memory + place_of(tl.where(live, old_rows + number, -1), *paging) * paging[3]
        _fill_rows(start, live, state, weights, template, std, width, first, cells, columns)
        done += tl.num_programs(0) * height


@inline
def _fill_rows(
    start: tl.tensor,
    live: tl.tensor,
    state: tl.tensor,
    weights: tl.tensor,
    template: tl.tensor,
    std: tl.tensor,
    width: tl.constexpr,
    first: tl.constexpr,
    cells: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    lane = tl.arange(0, columns)[None, :]
    for done in range(0, width, columns):
        draw = from_bits(std) * _normal(combine(state, done + lane))
        value = tl.where(std != 0, draw, 0).to(template.dtype.element_ty)
        write(start.to(weights.dtype) + done + lane, value, live & (done + lane < width))
    for done in range(first, cells, columns):
        initial = tl.load(template + done + lane, done + lane < cells, 0)
        tl.store(start + done + lane, initial, live & (done + lane < cells))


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
