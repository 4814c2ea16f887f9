"""A hash index from (field, ID) to a row number, by linear probing.

An empty slot is all zeros and `tag` is the field plus one, so no ID is reserved. A slot holds all
that is known of an ID but its row, so a lookup costs one cache miss.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.hashing import GOLDEN, combine, mix, unit_interval
from manyhot.kernels.cpu.jit import inline, kernel
from manyhot.kernels.cpu.simd import prefetch

SLOT = np.dtype([("id", "i8"), ("tag", "i4"), ("row", "i4"), ("count", "u4"), ("step", "u4")])
NO_ROW = -1
MAX_COUNT = 2**32 - 1
# Places in the `sizes` array, which kernels keep current even if Python is interrupted.
SLOTS_USED, ROWS_USED, HOLES = range(3)
_AHEAD = 24


@inline
def home(field: int, id_: int, capacity: int) -> int:
    """Rises with the hash, so moving to a larger index writes memory in order."""
    bits = mix(np.uint64(id_) + np.uint64(field) * GOLDEN)
    return int(np.int64(((bits >> np.uint64(32)) * np.uint64(capacity)) >> np.uint64(32)))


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
def _write_homes(slots: Array, fields: Array, ids: Array, out: Array) -> None:
    for i in range(len(ids)):
        out[i] = home(fields[i], ids[i], len(slots))


@inline
def _prefetch_ahead(slots: Array, homes: Array, i: int) -> None:
    if i + _AHEAD < len(homes):
        start = homes[np.uint64(i + _AHEAD)]
        prefetch(slots, start)
        prefetch(slots, start + 2)


@kernel
def find(slots: Array, fields: Array, ids: Array, rows: Array) -> None:
    """Write each ID's row, or NO_ROW."""
    _write_homes(slots, fields, ids, rows)
    for i in range(len(ids)):
        _prefetch_ahead(slots, rows, i)
        slot = slots[probe(slots, rows[i], fields[i], ids[i])]
        rows[i] = slot["row"] if slot["tag"] else NO_ROW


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
    min_count: int,
    probability: float,
    seed: np.uint64,
    first_draw: int,
) -> int:
    """Count each occurrence in turn and write its row, or NO_ROW while the ID waits.

    Stops before an ID that needs more room than there is, and returns how many are done.
    """
    _write_homes(slots, fields, ids, rows)
    for i in range(len(ids)):
        _prefetch_ahead(slots, rows, i)
        start = np.uint64(rows[i])
        place = probe(slots, rows[i], fields[i], ids[i])
        slot = slots[place]
        if slot["tag"] == 0 or slot["row"] == NO_ROW:
            if probability < 1:
                draw = combine(combine(combine(mix(seed), fields[i]), ids[i]), first_draw + i)
                if unit_interval(draw) >= probability:
                    rows[i] = NO_ROW
                    continue
            enters = slot["count"] + increment >= min_count
            if enters and sizes[ROWS_USED] >= max_rows:
                return i
            if slot["tag"] == 0:
                if sizes[SLOTS_USED] >= max_slots:
                    return i
                sizes[SLOTS_USED] += 1
                slot["id"], slot["tag"], slot["row"] = ids[i], fields[i] + 1, NO_ROW
            if enters:
                slot["row"] = sizes[ROWS_USED]
                sizes[ROWS_USED] += 1
        slot["count"] = min(slot["count"] + increment, MAX_COUNT)
        slot["step"] = step
        rows[i] = slot["row"]
        # Frequent IDs move to their home, where the first probe finds them.
        if place != start and slot["count"] > 2 * slots[start]["count"]:
            _swap(slots, place, start)
    return len(ids)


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
def remove(slots: Array, sizes: Array, fields: Array, ids: Array) -> None:
    """Forget IDs, admitted or waiting. Their rows stay behind as holes."""
    capacity = len(slots)
    for i in range(len(ids)):
        gap = np.int64(probe(slots, home(fields[i], ids[i], capacity), fields[i], ids[i]))
        if slots[gap]["tag"] == 0:
            continue
        sizes[SLOTS_USED] -= 1
        sizes[HOLES] += slots[gap]["row"] != NO_ROW
        # Later slots of the run move back, so that no probe stops early at the gap.
        place = (gap + 1) % capacity
        while slots[place]["tag"]:
            start = home(slots[place]["tag"] - 1, slots[place]["id"], capacity)
            if (place - start) % capacity >= (place - gap) % capacity:
                slots[gap] = slots[place]
                gap = place
            place = (place + 1) % capacity
        slot = slots[gap]
        slot["id"] = slot["tag"] = slot["row"] = slot["count"] = slot["step"] = 0


@kernel
def fill_holes(slots: Array, sizes: Array, rows: Array, taken: Array) -> None:
    """Move the last rows into the holes. `taken` is a False for each row that stays."""
    kept = len(taken)
    for i in range(len(slots)):
        if slots[i]["tag"] and 0 <= slots[i]["row"] < kept:
            taken[slots[i]["row"]] = True
    hole = 0
    for i in range(len(slots)):
        row = slots[i]["row"]
        if row >= kept:
            while taken[hole]:
                hole += 1
            for column in range(rows.shape[1]):
                rows[hole, column] = rows[row, column]
            slots[i]["row"] = hole
            hole += 1
    # New IDs count on finding zeros past the last row.
    for row in range(kept, sizes[ROWS_USED]):
        for column in range(rows.shape[1]):
            rows[row, column] = 0
    sizes[ROWS_USED], sizes[HOLES] = kept, 0


@kernel
def select(slots: Array, admitted: bool, out: Array) -> int:
    """Copy the slots of admitted IDs, or of waiting ones, to `out`. Returns their number."""
    size = 0
    for i in range(len(slots)):
        out[size] = slots[i]
        size += (slots[i]["tag"] != 0) & ((slots[i]["row"] != NO_ROW) == admitted)
    return size


@kernel
def gather(rows: Array, slots: Array, first_column: int, out: Array) -> None:
    """Copy some columns of each slot's row to `out`."""
    for i in range(len(slots)):
        if i + _AHEAD < len(slots):
            prefetch(rows, slots[i + _AHEAD]["row"] * rows.shape[1] + first_column)
        row = rows[slots[i]["row"], first_column:]
        for column in range(out.shape[1]):
            out[i, column] = row[column]
