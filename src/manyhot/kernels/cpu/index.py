"""A hash index from (field, ID) to a row number, by linear probing.

An empty slot is all zeros and `tag` is the field plus one, so no ID is reserved. A slot holds all
that is known of an ID but its row, so a lookup costs one cache miss.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import write_one
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import lowest_bit, prefetch, where
from manyhot.kernels.cpu.hashing import GOLDEN, combine, mix, scale_down, unit_interval

SLOT = np.dtype([("id", "i8"), ("tag", "i4"), ("row", "i4"), ("count", "u4"), ("step", "u4")])
NO_ROW = -1
# What `touch` writes for the padding ID, and for an ID that `admit` has yet to see.
PADDING, UNDECIDED = -2, -3
# What `touch` does to an ID: nothing, mark it as seen at this step, or count it as well.
READ, REFRESH, COUNT = range(3)
# A table's lookup may also be as READ, but give a row to each ID that needs no count for one.
ADMIT = 3
# A slot's `count` is the ID's occurrences, up to MAX_SEEN, plus GIVEN if its row came from outside.
GIVEN = 2**31
MAX_SEEN = GIVEN - 1
MAX_COUNT = GIVEN + MAX_SEEN
# For eviction, a given row is worth this many occurrences on top of its own.
GIVEN_WORTH = 100
# A count fades to a quarter in this many idle steps, and to a ninth in twice as many.
FADING_STEPS = 8
# Places in the `sizes` array, which kernels keep current even if Python is interrupted.
SLOTS_USED, ROWS_USED, HOLES = range(3)
# Slots and rows are asked for this many IDs ahead, so that their cache misses overlap.
_AHEAD = 96
# `admit` marks the IDs of a group in the bits of one word.
_GROUP = 64
# One over the deviation of the sum that `_normal` makes.
PER_DEVIATION = 1 / (65536 * (32 / 4 + 2 / 12) ** 0.5)


def padding_array(padding_id: int | None) -> Array:
    """The padding ID as kernels take it: an array of one ID or none."""
    return np.array([] if padding_id is None else [padding_id], np.int64)


@inline
def home(field: int, id_: int, capacity: int) -> int:
    """The first place at which an ID is looked for. Exports are laid out by it: it never changes.

    It rises with the hash, so moving to a larger index writes memory in order.
    """
    bits = mix(np.uint64(id_) + np.uint64(field) * GOLDEN)
    return scale_down(bits, capacity)


@inline
def probe(slots: Array, start: int, field: int, id_: int) -> np.uint64:
    """The place of this ID, or the empty place where it belongs."""
    place = np.uint64(start)
    while True:
        slot = slots[place]
        if (slot["id"] == id_ and slot["tag"] == field + 1) or slot["tag"] == 0:
            return place
        place += np.uint64(1)
        if place == np.uint64(len(slots)):
            place = np.uint64(0)


@inline
def _prefetch_home(slots: Array, start: int) -> None:
    """Most searches end within three slots, which may lie in two cache lines."""
    prefetch(slots, start)
    prefetch(slots, start + 2)


@inline
def _write_homes(slots: Array, fields: Array, ids: Array, out: Array) -> None:
    for i in range(len(ids)):
        out[i] = home(fields[i], ids[i], len(slots))
    # `_prefetch_ahead` asks for the later ones.
    for i in range(min(len(ids), _AHEAD)):
        _prefetch_home(slots, out[i])


@inline
def _prefetch_ahead(slots: Array, homes: Array, i: int) -> None:
    if i + _AHEAD < len(homes):
        _prefetch_home(slots, homes[np.uint64(i + _AHEAD)])


@inline
def _count_after(count: int, increment: int) -> np.int64:
    """The occurrences stop at MAX_SEEN, so that they never carry into GIVEN."""
    return min(np.int64(count) + increment, np.int64(count) | MAX_SEEN)


@kernel
def mark_given(slots: Array, fields: Array, ids: Array) -> None:
    """Note that the rows of these IDs, which must be there, came from outside."""
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(slots, home(fields[i + _AHEAD], ids[i + _AHEAD], len(slots)))
        place = probe(slots, home(fields[i], ids[i], len(slots)), fields[i], ids[i])
        slots[place]["count"] |= GIVEN


@kernel
def find(slots: Array, fields: Array, ids: Array, rows: Array) -> None:
    """Write each ID's row, or NO_ROW."""
    _write_homes(slots, fields, ids, rows)
    for i in range(len(ids)):
        _prefetch_ahead(slots, rows, i)
        slot = slots[probe(slots, rows[i], fields[i], ids[i])]
        rows[i] = slot["row"] if slot["tag"] else NO_ROW


@kernel
def touch(
    start: int,
    stop: int,
    slots: Array,
    fields: Array,
    ids: Array,
    counts: Array,
    rows: Array,
    padding: Array,
    action: int,
    step: int,
    min_count: int,
) -> None:
    """Look distinct IDs up, and count those that need no new slot or row.

    No slot moves, so threads can share the index. `padding` holds one ID or none.
    """
    fields, ids = fields[start:stop], ids[start:stop]
    counts, rows = counts[start:stop], rows[start:stop]
    _write_homes(slots, fields, ids, rows)
    for i in range(len(ids)):
        _prefetch_ahead(slots, rows, i)
        if len(padding) and ids[i] == padding[0]:
            rows[i] = PADDING
            continue
        slot = slots[probe(slots, rows[i], fields[i], ids[i])]
        if slot["tag"] == 0:
            rows[i] = UNDECIDED if action == COUNT else NO_ROW
            continue
        rows[i] = slot["row"]
        if action == COUNT:
            count = _count_after(slot["count"], counts[i])
            if slot["row"] == NO_ROW and count >= min_count:
                rows[i] = UNDECIDED
                continue
            slot["count"] = count
        if action != READ:
            slot["step"] = step


@kernel
def admit(
    slots: Array,
    sizes: Array,
    max_slots: int,
    max_rows: int,
    fields: Array,
    ids: Array,
    rows: Array,
    step: int,
    increment: int,
    repeats: Array | None,
    min_count: int,
    probability: float,
    seed: np.uint64,
    first_draw: int,
) -> int:
    """Count each occurrence in turn and write its row, or NO_ROW while the ID waits.

    With `repeats`, the IDs are the distinct ones of a single lookup, and each occurs that often.
    Stops before an ID that needs more room than there is, and returns how many are done.
    """
    _write_homes(slots, fields, ids, rows)
    for first in range(0, len(ids), _GROUP):
        last = min(first + _GROUP, len(ids))
        # Counting out of turn is safe only where nothing can stop the rest.
        room = min(max_slots - sizes[SLOTS_USED], max_rows - sizes[ROWS_USED])
        quick = (room >= last - first) & (increment == 1) & (repeats is None)
        missed = _count_at_home(first, last, slots, fields, ids, rows, step, quick)
        while missed:
            i = np.uint64(first + lowest_bit(missed))
            missed &= missed - np.uint64(1)
            start = np.uint64(rows[i])
            place = probe(slots, rows[i], fields[i], ids[i])
            slot = slots[place]
            if repeats is not None:
                increment = repeats[i]
            if slot["tag"] == 0 or slot["row"] == NO_ROW:
                if probability < 1:
                    lookup, chance = first_draw + int(np.int64(i)), probability
                    if repeats is not None:
                        lookup, chance = first_draw, 1 - (1 - probability) ** increment
                    draw = combine(combine(combine(mix(seed), fields[i]), ids[i]), lookup)
                    if unit_interval(draw) >= chance:
                        rows[i] = NO_ROW
                        continue
                enters = slot["count"] + increment >= min_count
                if enters and sizes[ROWS_USED] >= max_rows:
                    return int(np.int64(i))
                if slot["tag"] == 0:
                    if sizes[SLOTS_USED] >= max_slots:
                        return int(np.int64(i))
                    sizes[SLOTS_USED] += 1
                    slot["id"], slot["tag"], slot["row"] = ids[i], fields[i] + 1, NO_ROW
                if enters:
                    slot["row"] = sizes[ROWS_USED]
                    sizes[ROWS_USED] += 1
            slot["count"] = _count_after(slot["count"], increment)
            slot["step"] = step
            rows[i] = slot["row"]
            # Frequent IDs move to their home, where the first probe finds them.
            if place != start and slot["count"] > 2 * slots[start]["count"]:
                _swap(slots, place, start)
    return len(ids)


@inline
def _count_at_home(
    first: int,
    last: int,
    slots: Array,
    fields: Array,
    ids: Array,
    rows: Array,
    step: int,
    wanted: bool,
) -> np.uint64:
    """Count the admitted IDs that sit at their home, and return a bit for each other one.

    These are most of a log. Taking them first needs no branch, so cache misses overlap.
    """
    missed = np.uint64(0)
    for place in range(last - first):
        i = np.uint64(first + place)
        _prefetch_ahead(slots, rows, first + place)
        start = rows[i]
        slot = slots[np.uint64(start)]
        row, count = slot["row"], slot["count"]
        found = (slot["id"] == ids[i]) & (slot["tag"] == fields[i] + 1) & (row >= 0)
        found &= wanted & ((count & MAX_SEEN) < MAX_SEEN)
        slot["count"] = count + found
        slot["step"] = where(found, np.uint32(step), slot["step"])
        rows[i] = where(found, np.int64(row), start)
        missed |= np.uint64(not found) << np.uint64(place)
    return missed


@inline
def _swap(slots: Array, first: np.uint64, second: np.uint64) -> None:
    a, b = slots[first], slots[second]
    a["id"], b["id"] = b["id"], a["id"]
    a["tag"], b["tag"] = b["tag"], a["tag"]
    a["row"], b["row"] = b["row"], a["row"]
    a["count"], b["count"] = b["count"], a["count"]
    a["step"], b["step"] = b["step"], a["step"]


@kernel
def place_all(source: Array, slots: Array) -> int:
    """Copy the used slots of `source` into `slots`. Returns how many IDs were not there yet."""
    added = 0
    for i in range(len(source)):
        field, id_ = source[i]["tag"] - 1, source[i]["id"]
        if field >= 0:
            place = probe(slots, home(field, id_, len(slots)), field, id_)
            added += slots[place]["tag"] == 0
            slots[place] = source[i]
    return added


@kernel
def remove(slots: Array, sizes: Array, fields: Array, ids: Array, gone: Array) -> int:
    """Forget IDs, admitted or waiting. Their rows stay behind as holes.

    Copies their slots to `gone`, and returns how many those are.
    """
    capacity = len(slots)
    count = 0
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(slots, home(fields[i + _AHEAD], ids[i + _AHEAD], capacity))
        gap = int(np.int64(probe(slots, home(fields[i], ids[i], capacity), fields[i], ids[i])))
        if slots[gap]["tag"] == 0:
            continue
        gone[count] = slots[gap]
        count += 1
        sizes[SLOTS_USED] -= 1
        sizes[HOLES] += slots[gap]["row"] != NO_ROW
        # Later slots of the run move back, so that no probe stops early at the gap.
        place = gap
        while True:
            place = place + 1 if place + 1 < capacity else 0
            later = slots[np.uint64(place)]
            if later["tag"] == 0:
                break
            start = home(later["tag"] - 1, later["id"], capacity)
            # Copying a slot that stays does no harm, and saves a branch that is hard to predict.
            slots[np.uint64(gap)] = later
            moves = np.uint64(place - start) >= np.uint64(place - gap)
            gap = place if moves else gap
        slot = slots[gap]
        slot["id"] = slot["tag"] = slot["row"] = slot["count"] = slot["step"] = 0
    return count


@kernel
def fill_holes(slots: Array, sizes: Array, rows: Array, taken: Array, moving: Array) -> None:
    """Move the last rows into the holes.

    `taken` is a False for each row that stays and one more; `moving` has one place more than
    there are holes.
    """
    kept, moves = len(taken) - 1, 0
    for i in range(len(slots)):
        row = slots[i]["row"]
        stays = (slots[i]["tag"] != 0) & (row >= 0) & (row < kept)
        taken[np.uint64(kept + (row - kept) * stays)] = True
        moving[np.uint64(moves)] = i
        moves += (slots[i]["tag"] != 0) & (row >= kept)
    hole = 0
    for i in range(moves):
        if i + 2 * _AHEAD < moves:
            prefetch(slots, moving[i + 2 * _AHEAD])
            prefetch(rows, slots[moving[i + _AHEAD]]["row"] * rows.shape[1])
        while taken[hole]:
            hole += 1
        slot = slots[moving[i]]
        source, target = rows[slot["row"]], rows[hole]
        for column in range(len(source)):
            target[column] = source[column]
        slot["row"] = hole
        hole += 1
    # New IDs count on finding zeros past the last row.
    for row in range(kept, sizes[ROWS_USED]):
        for column in range(rows.shape[1]):
            rows[np.uint64(row), column] = 0
    sizes[ROWS_USED], sizes[HOLES] = kept, 0


@inline
def _is_kind(slots: Array, i: int, admitted: bool) -> bool:
    return bool((slots[i]["tag"] != 0) & ((slots[i]["row"] != NO_ROW) == admitted))


@inline
def _warmth(slots: Array, i: int, step: int) -> float:
    """The ID's count, faded by the square of the time since it was last seen.

    Any exponential would need a half-life that suits the table's turnover; a power does not.
    """
    count = np.int64(slots[i]["count"])
    worth = float((count & MAX_SEEN) + (count >= GIVEN) * GIVEN_WORTH)
    age = float(step - np.int64(slots[i]["step"]) + FADING_STEPS)
    return max(worth, 1.0) / (age * age)


@kernel
def list_warmth(slots: Array, admitted: bool, step: int, out: Array) -> None:
    """Write the warmth at this step of each admitted or waiting ID. `out` has a spare place."""
    size = 0
    for i in range(len(slots)):
        out[np.uint64(size)] = _warmth(slots, i, step)
        size += _is_kind(slots, i, admitted)


@kernel
def select_cold(slots: Array, admitted: bool, step: int, max_warmth: float, out: Array) -> int:
    """As `select`, for the IDs that are no warmer than this."""
    size = 0
    for i in range(len(slots)):
        out[np.uint64(size)] = slots[i]
        size += bool(_is_kind(slots, i, admitted) & (_warmth(slots, i, step) <= max_warmth))
    return size


@kernel
def select(slots: Array, admitted: bool, first_step: int, field: int, out: Array) -> int:
    """Copy the slots of admitted or of waiting IDs that were seen from `first_step` on to `out`.

    A negative `field` stands for all. `out` has a spare place. Returns their number.
    """
    size = 0
    for i in range(len(slots)):
        out[np.uint64(size)] = slots[i]
        in_field = (field < 0) | (slots[i]["tag"] == field + 1)
        size += bool(_is_kind(slots, i, admitted) & in_field & (slots[i]["step"] >= first_step))
    return size


@kernel
def sum_hashes(slots: Array, field: int) -> np.uint64:
    """A checksum of the admitted IDs, in any order. A negative `field` stands for all."""
    total = np.uint64(0)
    for i in range(len(slots)):
        in_field = (field < 0) | (slots[i]["tag"] == field + 1)
        bits = combine(np.uint64(slots[i]["id"]) * GOLDEN, slots[i]["tag"])
        total += bits * np.uint64(_is_kind(slots, i, True) & in_field)
    return total


@kernel
def gather(rows: Array, slots: Array, first_column: int, out: Array) -> None:
    """Copy some columns of each slot's row to `out`."""
    for i in range(len(slots)):
        if i + _AHEAD < len(slots):
            prefetch(rows, slots[i + _AHEAD]["row"] * rows.shape[1] + first_column)
        row = rows[slots[i]["row"], first_column:]
        for column in range(out.shape[1]):
            out[i, column] = row[column]


@kernel
def draw_rows(
    start: int,
    stop: int,
    matrix: Array,
    fields: Array,
    ids: Array,
    rows: Array,
    first_new: int,
    width: int,
    seed: np.uint64,
    std: float,
) -> None:
    """Fill the first columns of each new row with a draw that depends on its ID alone."""
    for i in range(start, stop):
        if rows[i] >= first_new:
            # The complement keeps these draws apart from those of admission.
            state = combine(combine(mix(~seed), fields[i]), ids[i])
            row = matrix[rows[i]]
            for column in range(width):
                write_one(row, column, std * _normal(combine(state, column)))


@inline
def _normal(bits: np.uint64) -> float:
    """Read a hash as a standard normal number, using no function that differs between hosts.

    It is the heads among 32 coins, smoothed by two uniform numbers. That sum has a kurtosis of
    2.94, which the cubic term raises to 3.
    """
    coins = bits >> np.uint64(32)
    coins -= (coins >> np.uint64(1)) & np.uint64(0x55555555)
    coins = (coins & np.uint64(0x33333333)) + ((coins >> np.uint64(2)) & np.uint64(0x33333333))
    coins = (coins + (coins >> np.uint64(4))) & np.uint64(0x0F0F0F0F)
    heads = (coins * np.uint64(0x01010101) >> np.uint64(8)) & np.uint64(0xFF0000)
    total = heads + (bits & np.uint64(0xFFFF)) + ((bits >> np.uint64(16)) & np.uint64(0xFFFF))
    x = float(np.int32(total) - (17 * 65536 - 1)) * PER_DEVIATION
    return x * (0.9925 + 0.0025 * x * x)
