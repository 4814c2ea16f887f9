"""Turn rows of cells into (field, ID, value) features."""

from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.hashing import combine
from manyhot.kernels.cpu.jit import inline, kernel
from manyhot.kernels.cpu.text_values import (
    AMBIGUOUS,
    DECIMAL,
    INTEGER,
    bucket_id,
    is_plain_word,
    read_number,
    short_count,
    text_id,
    word_id,
)
from manyhot.kernels.cpu.text_words import byte_at, cell_at, first_bytes, load_word, trimmed

AS_ID, AS_INTEGER, AS_AMOUNT, AS_MULTI = range(4)
# The last three are working space: the form of cell that is quick to read in this column, and
# the features that crosses take from the present row.
PLAN = np.dtype(
    [(name, "i8") for name in ("column", "role", "separator", "bits", "needs", "first", "size")]
)
NO_FAULT = -1

_Out = tuple[Array, Array, Array]
_MAX_PER_CELL = 3
_FORM, _ID, _RANGE = range(3)
_OTHER, _WORD, _COUNT_OR_EMPTY, _COUNT, _NEVER = range(5)


@inline
def _put(out: _Out, at: int, field: int, id_: np.uint64, value: float) -> int:
    place = np.uint64(at)
    out[0][place], out[1][place], out[2][place] = field, id_, value
    return at + 1


@inline
def _put_values(
    out: _Out,
    at: int,
    field: int,
    text: Array,
    start: int,
    end: int,
    separator: int,
) -> int:
    first = at
    while start < end:
        stop = start
        while stop < end and byte_at(text, stop) != separator:
            stop += 1
        left, right = trimmed(text, start, stop)
        if left < right:
            at = _put(out, at, field, text_id(text, left, right), 1.0)
        start = stop + 1
    if at == first:
        at = _put(out, at, field, word_id(np.uint64(0), 0), 1.0)
    for place in range(first, at):
        out[2][place] = 1 / (at - first)
    return at


@inline
def _put_cross(out: _Out, at: int, field: int, plan: Array, members: Array) -> int:
    """Write every combination of the members' features. Returns -1 if they do not fit."""
    combinations = 1
    for member in members:
        if member >= 0:
            combinations *= plan[member]["size"]
            if at + combinations > len(out[1]):
                return -1
    for combination in range(combinations):
        id_, value, rest = np.uint64(0), 1.0, combination
        for member in members:
            if member >= 0:
                choice, size = plan[member]["first"], plan[member]["size"]
                if size > 1:
                    choice, rest = choice + rest % size, rest // size
                id_, value = combine(id_, out[1][choice]), value * out[2][choice]
        at = _put(out, at, field, id_, value)
    return at


@inline
def _put_number(
    out: _Out, at: int, field: int, step: Any, kind: int, amount: float, id_: np.uint64
) -> int:
    if kind == DECIMAL or (kind == INTEGER and step["role"] == AS_AMOUNT):
        # Crosses take a cell's first feature.
        at = _put(out, at, field, bucket_id(amount, step["bits"] + 1), 1.0)
        at = _put(out, at, field, bucket_id(amount, step["bits"] + 4), 1.0)
    else:
        at = _put(out, at, field, id_, 1.0)
        if kind != INTEGER:
            return at
        if step["bits"]:
            at = _put(out, at, field, bucket_id(amount, step["bits"]), 1.0)
    return _put(out, at, field, bucket_id(amount, 0), 1.0)


@inline
def _put_short_cells(
    out: _Out, at: int, field: int, plan: Array, short: Array, first_cell: int
) -> tuple[int, int]:
    """Copy the features that `_read_short_cells` made, up to a cell that needs more work."""
    while field < len(plan):
        step = plan[np.uint64(field)]
        cell = np.uint64(first_cell + step["column"])
        form, needs = short[_FORM, cell], step["needs"]
        if form < needs:
            break
        step["first"] = at
        # The range is always written, and then kept or not, since empty cells come at random.
        _put(out, at, field, short[_ID, cell], 1.0)
        _put(out, at + 1, field, short[_RANGE, cell], 1.0)
        at += 1 + (form + needs == _COUNT + _COUNT_OR_EMPTY)
        field += 1
    return at, field


@inline
def _read_short_cells(text: Array, spans: Array, size: int, short: Array) -> None:
    """Read every cell as if it were one plain word. With no branches, this runs on vectors."""
    forms, ids, ranges = short[_FORM], short[_ID], short[_RANGE]
    edges = spans.flat
    for cell in range(size):
        start, end = edges[2 * cell], edges[2 * cell + 1]
        ids[cell], forms[cell] = load_word(text, start), end - start
    for cell in range(size):
        length = forms[cell]
        word = first_bytes(np.uint64(ids[cell]), length)
        is_count, count = short_count(word, length)
        forms[cell] = is_plain_word(word, length) * (_WORD + is_count * (1 + (length > 0)))
        ids[cell], ranges[cell] = word_id(word, length), bucket_id(count, 0)


@kernel
def write_features(
    text: Array,
    spans: Array,
    plan: Array,
    crosses: Array,
    style: int,
    spare: Array,
    short: Array,
    offsets: Array,
    out: _Out,
) -> tuple[int, int]:
    """Fill `out`, which is fields, IDs and values, with as many whole rows as fit.

    Field f comes from `plan[f]`, and the fields after those from the rows of `crosses`, which
    are padded with -1. `short` is working space, 3 by the cells of some rows. Returns the rows
    written, and the field of an ambiguous number in the next row or NO_FAULT.
    """
    for step in plan:
        is_count = step["role"] == AS_INTEGER and step["bits"] == 0
        step["needs"] = _WORD if step["role"] == AS_ID else _COUNT_OR_EMPTY if is_count else _NEVER
        step["size"] = 1
    width, room = spans.shape[1], len(out[1]) - _MAX_PER_CELL * len(plan)
    at = offsets[0] = first_cell = cells_read = 0
    for row in range(len(spans)):
        if at > room:
            return row, NO_FAULT
        if first_cell == cells_read:
            first_cell, cells_read = 0, min(short.shape[1], (len(spans) - row) * width)
            _read_short_cells(text, spans[row:], cells_read, short)
        field = 0
        while True:
            at, field = _put_short_cells(out, at, field, plan, short, first_cell)
            if field == len(plan):
                break
            step = plan[field]
            start, end = cell_at(text, spans, row, step["column"])
            step["first"] = at
            if step["role"] == AS_ID:
                at = _put(out, at, field, text_id(text, start, end), 1.0)
            elif step["role"] == AS_MULTI:
                if at + (end - start) // 2 > room:
                    return row, NO_FAULT
                at = _put_values(out, at, field, text, start, end, step["separator"])
                step["size"] = at - step["first"]
            else:
                kind, amount, id_ = read_number(text, start, end, style, spare)
                if kind == AMBIGUOUS:
                    return row, field
                at = _put_number(out, at, field, step, kind, amount, id_)
            field += 1
        for cross in range(len(crosses)):
            at = _put_cross(out, at, len(plan) + cross, plan, crosses[cross])
            if at < 0:
                return row, NO_FAULT
        offsets[row + 1] = at
        first_cell += width
    return len(spans), NO_FAULT
