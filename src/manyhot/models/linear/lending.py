"""The kernels that copy beliefs out of a table's shards, and bring their changes back."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import load, prefetch, store
from manyhot.kernels.cpu.index import MAX_SEEN, NO_ROW, ROWS_USED, SLOTS_USED, home, probe

_AHEAD = 32


@kernel
def lend(
    index: tuple[Array, Array],
    matrix: Array,
    asked: Array,
    step: int,
    admit: bool,
    absent: Array,
    rows: Array,
    lent: Array,
) -> None:
    """Find each key's row, and copy it. To `admit`, there must be room for all keys to be new.

    A key's slot is fetched some keys ahead, and its row copied as many later.
    """
    slots, sizes = index
    count = len(asked)
    for i in range(count):
        rows[i] = home(asked[i]["field"], asked[i]["id"], len(slots))
    for turn in range(count + _AHEAD):
        if turn + _AHEAD < count:
            coming = np.uint32(rows[np.uint64(turn + _AHEAD)])
            prefetch(slots, coming)
            prefetch(slots, coming + 2)
        if turn < count:
            key = asked[np.uint64(turn)]
            slot = slots[probe(slots, rows[np.uint64(turn)], key["field"], key["id"])]
            if admit:
                if slot["tag"] == 0 or slot["row"] == NO_ROW:
                    sizes[SLOTS_USED] += slot["tag"] == 0
                    slot["id"], slot["tag"] = key["id"], key["field"] + 1
                    slot["row"] = sizes[ROWS_USED]
                    sizes[ROWS_USED] += 1
                slot["count"] = min(np.int64(slot["count"]) + key["repeats"], MAX_SEEN)
                slot["step"] = step
            row = rows[np.uint64(turn)] = slot["row"] if slot["tag"] else NO_ROW
            _prefetch_row(matrix, row)
        if turn >= _AHEAD:
            done = np.uint64(turn - _AHEAD)
            source = matrix[np.uint64(rows[done])] if rows[done] >= 0 else absent
            _copy(source, lent[done], len(absent))


@kernel
def read(
    indexes: tuple[Array, ...],
    matrices: tuple[Array, ...],
    keys: tuple[Array, Array, Array],
    absent: Array,
    rows: Array,
    beliefs: Array,
) -> None:
    """Copy the beliefs of some fields and IDs, from the shards that the third array names."""
    fields, ids, shards = keys
    for first in range(0, len(ids), _AHEAD):
        last = min(first + _AHEAD, len(ids))
        for i in range(first, last):
            rows[i] = home(fields[i], ids[i], len(indexes[shards[i]]))
            prefetch(indexes[shards[i]], rows[i])
        for i in range(first, last):
            slots = indexes[shards[i]]
            slot = slots[probe(slots, rows[i], fields[i], ids[i])]
            rows[i] = slot["row"] if slot["tag"] else NO_ROW
            _prefetch_row(matrices[shards[i]], rows[i])
        for i in range(first, last):
            matrix = matrices[shards[i]]
            _copy(matrix[np.uint64(rows[i])] if rows[i] >= 0 else absent, beliefs[i], len(absent))


@kernel
def take_back(matrix: Array, rows: Array, returned: Array, is_whole: bool) -> None:
    """Write whole beliefs to their rows, or else add changes. The rows need not be distinct."""
    width = returned.shape[1]
    for i in range(len(rows)):
        _prefetch_row(matrix, rows[np.uint64(min(i + _AHEAD, len(rows) - 1))])
        if rows[i] < 0:
            continue
        row = matrix[np.uint64(rows[i])]
        if is_whole:
            _copy(returned[i], row, width)
            continue
        for at in range(0, width - 1, 2):
            store(row, at, load(row, at, 2) + load(returned[i], at, 2))
        if width % 2:
            row[width - 1] += returned[i, width - 1]


@kernel
def arrange(lent: Array, places: Array, beliefs: Array) -> None:
    """Put the beliefs in the order of the keys. `places` are theirs in the order of the holders."""
    for i in range(len(places)):
        _copy(lent[np.uint64(places[i])], beliefs[i], beliefs.shape[1])


@kernel
def prepare_return(beliefs: Array, places: Array, lent: Array, is_whole: bool) -> None:
    """Replace what was lent by the whole beliefs, or else by their changes."""
    width = beliefs.shape[1]
    for i in range(len(places)):
        row = lent[np.uint64(places[i])]
        if is_whole:
            _copy(beliefs[i], row, width)
            continue
        for at in range(0, width - 1, 2):
            store(row, at, load(beliefs[i], at, 2) - load(row, at, 2))
        if width % 2:
            row[width - 1] = beliefs[i, width - 1] - row[width - 1]


@inline
def _prefetch_row(matrix: Array, row: int) -> None:
    width = matrix.shape[1]
    prefetch(matrix, row * width)
    prefetch(matrix, row * width + width - 1)


@inline
def _copy(source: Array, target: Array, width: int) -> None:
    """In pairs, since an evidence has its precision. Rows are too short for the compiler's way."""
    for at in range(0, width - 1, 2):
        store(target, at, load(source, at, 2))
    target[np.uint64(width - 1)] = source[np.uint64(width - 1)]
