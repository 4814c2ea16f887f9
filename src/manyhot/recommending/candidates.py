"""Find a history's candidates, and what the network is told of each.

A history is weighted in LANES ways at once. Each item that it reaches gets a *slot*, which holds a
sum for each way. The history's own items have the first slots, the latest first.
"""

from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import prefetch_span, read, read_one
from manyhot.kernels.compiler.elementary import exp, log
from manyhot.kernels.compiler.jit import inline, kernel, subroutine
from manyhot.kernels.compiler.simd import (
    absolute,
    group_sums,
    lane_numbers,
    load,
    multiply_add,
    splat,
    spread,
    sqrt,
    store,
    tile,
    where,
)
from manyhot.recommending.histories import Histories
from manyhot.recommending.largest import key_of, number_in, put_largest_first
from manyhot.recommending.neighbours import Neighbours
from manyhot.recommending.tables import LANES, LENGTH, PRIOR, STRENGTH, Tables
from manyhot.recommending.vectors import aligned_zeros

CANDIDATES = 200
# Only the latest of a history count. All of it is still kept out of its list.
_MOST_ROWS, _MOST_ITEMS, _MOST_FOLLOWED = 1000, 300, 50
# A row's weight in each lane is exp of these times: the rows after its basket, the baskets after
# it, and its item's first three facts. The last line is then added.
_ROWS, _BASKETS, _FIRST_FACT, _FLOOR = 0, 1, 2, 5
_WITH_CLOCK = [
    [0, -0.36, -0.05, 0, 0, -20, -0.36, 0],
    [0, 0, 0, -0.36, 0, 0, 0, 0],
    [0, 0, 0, 0, -0.5, 0, 0, 0],
    [0, 0, 0, 0, 0, 0, 0, 0],
    [0, 0, 0, 0, 0, 0, 0, 0],
    [0, 0, 0, 0, 0, 0, 0.03, 0],
]
_WITHOUT_CLOCK = [
    [0, 0, 0, 0, 0, 0, 0, 0],
    [0, 0, 0, 0, 0, 0, 0, 0],
    [0, -0.5, 0, -1, 0.5, 0, 0, 0],
    [0, 0, -1, 0, 0, 1, 0, 0],
    [0, 0, 0, 0, 0, -1, 0, 0],
    [0, 0, 0, 0, 0, 0, 0, 0],
]
# The first lanes also weigh the history's vectors. One chooses the candidates, and the last one
# adds up squares.
_TASTES, _CHOOSING, _SQUARES = 4, 6, 7
_TASTE_LANES = _TASTES * LANES
# The planes of `Room.sums`, and the first columns of each group of a candidate's inputs.
_TOGETHER, _FOLLOWING, _OWN = range(3)
_AT_TOGETHER, _AT_VECTORS, _AT_OWN, _AT_FOLLOWING, _WIDTH = range(LANES, 6 * LANES, LANES)
_AHEAD = 4  # A vector is prefetched so many candidates before its use.
_NO_SLOT = np.uint32(2**32 - 1)
_ZERO, _ONE = np.float32(0), np.float32(1)
# These keep weights and sums from slow, subnormal numbers, and divisors from zero.
_LEAST_EXPONENT, _TINY = np.float32(-20), np.float32(1e-7)
# The prior of a candidate that nothing leads to, against a usual one's.
_LEAST_PRIOR = np.float32(0.05)


class Rules(NamedTuple):
    """Which items a list may hold. `among` counts only if it `is_limited`."""

    repeats: bool
    is_limited: bool = False
    among: Array = np.empty(0, np.uint32)
    without: Array = np.empty(0, np.uint32)


class Room(NamedTuple):
    """One thread's working space. The first four stay as they were found."""

    slots: Array  # of each item
    sums: Array
    is_barred: Array  # of each slot
    weighting: Array
    touched: Array  # the item of each slot
    keys: Array
    tastes: Array
    usual: Array  # the inputs of the candidates that a list has without filters
    levels: Array

    @staticmethod
    def of(tables: Tables, *, has_clock: bool) -> "Room":
        size = len(tables.facts)
        width = _WIDTH if has_clock else _AT_FOLLOWING
        return Room(
            slots=np.full(size, _NO_SLOT),
            sums=aligned_zeros(3, size, LANES),
            is_barred=np.zeros(size, bool),
            weighting=np.array(_WITH_CLOCK if has_clock else _WITHOUT_CLOCK, np.float32),
            touched=np.empty(size + 1, np.uint32),
            keys=np.empty(size + 1, np.int64),
            tastes=aligned_zeros(tables.vectors.shape[1] * _TASTES),
            usual=np.empty((CANDIDATES, width), np.float32),
            levels=np.empty(width, np.float32),
        )


class Candidates(NamedTuple):
    """A row for each history. Where it has too few candidates, their priors are -inf."""

    items: Array
    inputs: Array
    priors: Array  # their scores before the network's corrections


def find_candidates(
    tables: Tables, histories: Histories, rules: Rules, least: int, room: Room
) -> Candidates:
    """Each history's candidates: at `least` so many, if the rules leave them."""
    most = len(rules.among) if rules.is_limited else len(tables.facts)
    shape = len(histories), min(max(least, CANDIDATES), most)
    inputs = np.empty((*shape, len(room.levels)), np.float32)
    found = Candidates(np.zeros(shape, np.uint32), inputs, np.full(shape, -np.inf, np.float32))
    _describe(tables, histories.starts, histories.items, histories.times, rules, room, found)
    return found


def find_sources(
    tables: Tables, histories: Histories, lists: Array, count: int, room: Room
) -> tuple[Array, Array]:
    """For each listed item, the history's `count` that lead to it most, and how strongly."""
    shape = *lists.shape, count
    sources, strengths = np.zeros(shape, np.uint32), np.zeros(shape, np.float32)
    rows = histories.starts, histories.items, histories.times
    _trace(tables, *rows, lists, room, sources, strengths)
    return sources, strengths


@kernel
def _describe(
    tables: Tables,
    starts: Array,
    items: Array,
    times: Array,
    rules: Rules,
    room: Room,
    found: Candidates,
) -> None:
    wanted = found.items.shape[1]
    is_filtered = rules.is_limited or len(rules.without) > 0 or wanted > CANDIDATES
    for history in range(len(starts) - 1):
        rows = slice(starts[history], starts[history + 1])
        weighed = _weigh(tables, items[rows], times[rows], room)
        own = _give_slots(items[rows], room, weighed)
        _write_tastes(tables.vectors, room, weighed)
        count = _add_neighbours(tables.together, room, weighed, room.sums[_TOGETHER], own)
        followed = min(weighed, _MOST_FOLLOWED)
        count = _add_neighbours(tables.following, room, followed, room.sums[_FOLLOWING], count)
        count = _give_slots(tables.popular[: own + CANDIDATES], room, count)

        # The usual candidates set the scale of the inputs, so that no filter changes a score.
        first = 0 if rules.repeats else own
        inputs = room.usual if is_filtered else found.inputs[history]
        chosen = _choose(tables, room, first, count, inputs)
        evidence = _write_levels(inputs[:chosen], room)
        if is_filtered:
            count = _give_slots(tables.popular[: own + wanted + len(rules.without)], room, count)
            count = _apply(rules, room, count)
            inputs = found.inputs[history]
            chosen = _choose(tables, room, first, count, inputs)

        _standardise(inputs[:chosen], room.levels)
        length, strength = log(np.float32(own + 1)), log(room.levels[_AT_TOGETHER])
        for place in range(chosen):
            slot = number_in(room.keys[place])
            item = found.items[history, place] = room.touched[slot]
            prior = log((_evidence(room, slot) / evidence + _LEAST_PRIOR) * tables.boosts[item])
            found.priors[history, place] = inputs[place, PRIOR] = prior
            inputs[place, LENGTH], inputs[place, STRENGTH] = length, strength
        _clear(room, weighed, count)


@inline
def _slot_for(item: int, room: Room, count: int) -> tuple[np.uint64, int]:
    """The item's slot, and the count of slots then. No branch could predict whether it is new."""
    slot = min(np.uint64(room.slots[item]), np.uint64(count))
    room.slots[item] = slot
    room.touched[np.uint64(count)] = item
    return slot, count + (slot == np.uint64(count))


@inline
def _give_slots(items: Array, room: Room, count: int) -> int:
    for item in items:
        count = _slot_for(item, room, count)[1]
    return count


@subroutine
def _weigh(tables: Tables, items: Array, times: Array, room: Room) -> int:
    """Add up the weights of each of the latest items. Returns how many items those are."""
    weighting, weights = room.weighting, room.sums[_OWN]
    count = later_rows = later_baskets = 0
    for age in range(min(len(items), _MOST_ROWS)):
        row = len(items) - 1 - age
        if age and times[row] != times[row + 1]:
            later_rows, later_baskets = age, later_baskets + 1
        exponent = load(weighting, _ROWS * LANES, LANES) * later_rows
        exponent += load(weighting, _BASKETS * LANES, LANES) * later_baskets
        for fact in range(_FLOOR - _FIRST_FACT):
            powers = load(weighting, (_FIRST_FACT + fact) * LANES, LANES)
            exponent += powers * tables.facts[items[row], fact]
        weight = exp(where(exponent > _LEAST_EXPONENT, exponent, _LEAST_EXPONENT))
        weight += load(weighting, _FLOOR * LANES, LANES)
        slot, count = _slot_for(items[row], room, count)
        at = np.int64(slot) * LANES
        store(weights, at, load(weights, at, LANES) + weight)
        if count == _MOST_ITEMS:
            break
    return count


@subroutine
def _add_neighbours(table: Neighbours, room: Room, sources: int, sums: Array, count: int) -> int:
    is_square = lane_numbers(splat(_ZERO, LANES)) == _SQUARES
    for source in range(sources):
        item, coming = room.touched[source], room.touched[min(source + 1, sources - 1)]
        first, end = table.starts[coming], table.starts[coming + 1]
        prefetch_span(table.items, first, end - first)
        prefetch_span(table.values, first, end - first)
        weights = load(room.sums[_OWN], source * LANES, LANES)
        for entry in range(table.starts[item], table.starts[item + 1]):
            slot, count = _slot_for(table.items[np.uint64(entry)], room, count)
            value, at = read_one(table.values, entry, _ZERO), np.int64(slot) * LANES
            factors = where(is_square, value, weights)
            store(sums, at, multiply_add(factors, value, load(sums, at, LANES)))
    return count


@inline
def _write_tastes(vectors: Array, room: Room, weighed: int) -> None:
    """The weighted sums of the history's vectors, with their runs of LANES numbers in turn."""
    rank, zeros, wide = vectors.shape[1], splat(_ZERO, LANES), splat(_ZERO, _TASTE_LANES)
    for at in range(0, len(room.tastes), _TASTE_LANES):
        store(room.tastes, at, wide)
    for slot in range(weighed):
        item = room.touched[slot]
        if item >= len(vectors):
            continue
        weights = spread(load(room.sums[_OWN], slot * LANES, _TASTES), wide)
        for column in range(0, rank, LANES):
            numbers = tile(read(vectors, item * rank + column, LANES, zeros), wide)
            sums = load(room.tastes, column * _TASTES, _TASTE_LANES)
            store(room.tastes, column * _TASTES, multiply_add(numbers, weights, sums))


@inline
def _has_clock(room: Room) -> bool:
    return len(room.levels) > _AT_FOLLOWING


@inline
def _evidence(room: Room, slot: int) -> Any:
    """How strongly the history leads to a slot's item. Sums that must be zero are not read."""
    sums, at = room.sums, np.uint64(slot)
    total = sums[_TOGETHER, at, _CHOOSING]
    if _has_clock(room):
        total += sums[_FOLLOWING, at, _CHOOSING]
    if slot < _MOST_ITEMS:
        total += sums[_OWN, at, _CHOOSING]
    return total


@inline
def _apply(rules: Rules, room: Room, count: int) -> int:
    count = _give_slots(rules.without, room, _give_slots(rules.among, room, count))
    for slot in range(count):
        room.is_barred[slot] = rules.is_limited
    for item in rules.among:
        room.is_barred[room.slots[item]] = False
    for item in rules.without:
        room.is_barred[room.slots[item]] = True
    return count


@subroutine
def _choose(tables: Tables, room: Room, first: int, count: int, inputs: Array) -> int:
    """Put the best slots from `first` on at the front of the keys, and write their raw inputs."""
    allowed = 0
    for slot in range(first, count):
        boost = tables.boosts[room.touched[np.uint64(slot)]]
        room.keys[np.uint64(allowed)] = key_of((_evidence(room, slot) + _TINY) * boost, slot)
        allowed += not room.is_barred[np.uint64(slot)]
    chosen = put_largest_first(room.keys, allowed, len(inputs))
    rank = tables.vectors.shape[1]
    for place in range(chosen):
        slot, row = number_in(room.keys[place]), inputs[place]
        coming = room.touched[number_in(room.keys[min(place + _AHEAD, chosen - 1)])]
        prefetch_span(tables.vectors, coming * rank, rank)
        item = room.touched[slot]
        store(row, 0, load(tables.facts, item * LANES, LANES))
        store(row, _AT_TOGETHER, load(room.sums[_TOGETHER], slot * LANES, LANES))
        _write_matches(tables.vectors, item, room.tastes, row)
        store(row, _AT_OWN, load(room.sums[_OWN], slot * LANES, LANES))
        if _has_clock(room):
            store(row, _AT_FOLLOWING, load(room.sums[_FOLLOWING], slot * LANES, LANES))
    return chosen


@inline
def _write_matches(vectors: Array, item: int, tastes: Array, row: Array) -> None:
    """The item's vector times each taste: over its first quarter, and over all of it."""
    rank = vectors.shape[1] if item < len(vectors) else 0
    zeros, sums = splat(_ZERO, LANES), splat(_ZERO, _TASTE_LANES)
    for part, (first, end) in enumerate(((0, rank // 4), (rank // 4, rank))):
        for column in range(first, end, LANES):
            numbers = tile(read(vectors, item * rank + column, LANES, zeros), sums)
            sums = multiply_add(numbers, load(tastes, column * _TASTES, _TASTE_LANES), sums)
        store(row, _AT_VECTORS + part * _TASTES, group_sums(sums, splat(_ZERO, _TASTES)))


@inline
def _write_levels(inputs: Array, room: Room) -> np.float32:
    """Each input's root mean square. Returns the candidates' mean evidence."""
    share, width = _ONE / np.float32(max(len(inputs), 1)), inputs.shape[1]
    for column in range(_AT_TOGETHER, width, LANES):
        squares = splat(_ZERO, LANES)
        for place in range(len(inputs)):
            numbers = load(inputs, place * width + column, LANES)
            squares = multiply_add(numbers, numbers, squares)
        store(room.levels, column, sqrt(squares * share) + _TINY)
    total = _ZERO
    for place in range(len(inputs)):
        total += _evidence(room, number_in(room.keys[place]))
    return total * share + _TINY


@inline
def _standardise(inputs: Array, levels: Array) -> None:
    """The signed root of each input over its level, which evens out short and long histories."""
    width = inputs.shape[1]
    for column in range(_AT_TOGETHER, width, LANES):
        factors = _ONE / load(levels, column, LANES)
        for place in range(len(inputs)):
            numbers = load(inputs, place * width + column, LANES)
            roots = sqrt(absolute(numbers) * factors)
            store(inputs, place * width + column, where(numbers < _ZERO, _ZERO - roots, roots))


@subroutine
def _clear(room: Room, weighed: int, count: int) -> None:
    zeros = splat(_ZERO, LANES)
    for slot in range(weighed):
        store(room.sums[_OWN], slot * LANES, zeros)
    for slot in range(count):
        room.slots[room.touched[slot]] = _NO_SLOT
        room.is_barred[slot] = False
        store(room.sums[_TOGETHER], slot * LANES, zeros)
        if _has_clock(room):
            store(room.sums[_FOLLOWING], slot * LANES, zeros)


@kernel
def _trace(
    tables: Tables,
    starts: Array,
    items: Array,
    times: Array,
    lists: Array,
    room: Room,
    sources: Array,
    strengths: Array,
) -> None:
    """Split each listed item's evidence among the history's items."""
    parts = room.sums[_TOGETHER]
    for history in range(len(lists)):
        rows = slice(starts[history], starts[history + 1])
        weighed = _weigh(tables, items[rows], times[rows], room)
        count = _give_slots(lists[history], room, weighed)
        for source in range(weighed):
            item = room.touched[source]
            parts[source, 0] = 1
            _add_parts(tables.together, item, room.slots, parts)
            if source < _MOST_FOLLOWED:
                _add_parts(tables.following, item, room.slots, parts)
            for place, listed in enumerate(lists[history]):
                strength = parts[room.slots[listed], 0] * room.sums[_OWN, source, _CHOOSING]
                _insert(item, strength, sources[history, place], strengths[history, place])
            for slot in range(count):
                parts[slot, 0] = 0
        _clear(room, weighed, count)


@inline
def _add_parts(table: Neighbours, item: int, slots: Array, parts: Array) -> None:
    for entry in range(table.starts[item], table.starts[item + 1]):
        slot, value = slots[table.items[entry]], read_one(table.values, entry, _ZERO)
        if slot != _NO_SLOT:
            parts[slot, 0] += value


@inline
def _insert(item: int, strength: float, items: Array, strengths: Array) -> None:
    """Put an item into a list that has the strongest first."""
    for place in range(len(items)):
        if strength > strengths[place]:
            item, items[place] = items[place], item
            strength, strengths[place] = strengths[place], strength
