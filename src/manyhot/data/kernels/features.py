"""Turn rows of cells into (field, ID, value) features."""

import math
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.tokens import Out, put, put_tokens
from manyhot.data.kernels.values import (
    AMBIGUOUS,
    DECIMAL,
    INTEGER,
    TEXT,
    bucket_id,
    is_plain_word,
    parse_number,
    read_number,
    short_count,
    text_id,
    word_id,
)
from manyhot.data.kernels.words import (
    LIST_MARK,
    byte_at,
    cell_at,
    first_bytes,
    load_word,
    trimmed,
)
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu.hashing import combine

MAX_ROW_FEATURES = 1 << 20
AS_ID, AS_INTEGER, AS_AMOUNT, AS_MULTI, AS_VECTOR, AS_WEIGHTED, AS_TIME = range(7)
# The last three are working space: the form of cell that is quick to read in this column, and
# the features that crosses take from the present row.
_PLAN_NAMES = "column", "role", "separator", "bits", "time", "needs", "first", "size"
PLAN = np.dtype([(name, "i8") for name in _PLAN_NAMES])
NO_FAULT = -1

MAX_PER_CELL = 5
_DAY, _DAYS_IN_YEAR = 86_400, 365.2425
_FORM, _ID, _RANGE = range(3)
_OTHER, _WORD, _COUNT_OR_EMPTY, _COUNT, _NEVER = range(5)


@inline
def _value_end(text: Array, position: int, end: int, separator: int) -> int:
    while position < end:
        if byte_at(text, position) == separator or byte_at(text, position) == LIST_MARK:
            break
        position += 1
    return position


@inline
def _put_values(
    out: Out,
    at: int,
    room: int,
    field: int,
    text: Array,
    start: int,
    end: int,
    separator: int,
) -> int:
    first = at
    while start < end:
        stop = _value_end(text, start, end, separator)
        left, right = trimmed(text, start, stop)
        if at > room:
            return -1
        if left < right:
            at = put(out, at, field, text_id(text, left, right), 1.0)
        start = stop + 1
    if at == first:
        at = put(out, at, field, word_id(np.uint64(0), 0), 1.0)
    for place in range(first, at):
        out[2][place] = 1 / (at - first)
    return at


@inline
def _put_vector(
    out: Out, at: int, room: int, field: int, text: Array, start: int, end: int, bits: int
) -> int:
    """Each place in the list is an amount of its own."""
    first, place = at, np.uint64(0)
    while start < end:
        stop = _value_end(text, start, end, LIST_MARK)
        if at > room:
            return -1
        kind, amount = parse_number(text, start, stop, False)
        if kind == TEXT:
            at = put(out, at, field, combine(place, text_id(text, start, stop)), 1.0)
        else:
            at = put(out, at, field, combine(place, bucket_id(amount, bits + 2)), 1.0)
            at = put(out, at, field, combine(place, bucket_id(amount, 0)), 1.0)
        start, place = stop + 1, place + np.uint64(1)
    # A long vector must not drown the other columns.
    for feature in range(first, at):
        out[2][feature] = min(1.0, 4 / math.sqrt(at - first))
    return at


@inline
def _put_time(out: Out, at: int, field: int, seconds: float, with_year: bool) -> int:
    """The hour of the week, which crosses take, the hour of the day, and the weekday."""
    hours, days = np.int64(seconds // 3600), np.int64(seconds // _DAY)
    at = put(out, at, field, combine(np.uint64(1), hours % 168), 1.0)
    at = put(out, at, field, combine(np.uint64(2), hours % 24), 1.0)
    at = put(out, at, field, combine(np.uint64(3), days % 7), 1.0)
    if with_year:
        months = np.int64(days * 12 // _DAYS_IN_YEAR)
        at = put(out, at, field, combine(np.uint64(4), months % 12), 1.0)
        at = put(out, at, field, combine(np.uint64(5), months // 12), 1.0)
    return at


@inline
def _put_cross(out: Out, at: int, field: int, plan: Array, members: Array) -> int:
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
        at = put(out, at, field, id_, value)
    return at


@inline
def _put_number(
    out: Out, at: int, field: int, step: Any, kind: int, amount: float, id_: np.uint64
) -> int:
    if kind == DECIMAL or (kind == INTEGER and step["role"] == AS_AMOUNT):
        # Crosses take a cell's first feature.
        at = put(out, at, field, bucket_id(amount, step["bits"] + 1), 1.0)
        at = put(out, at, field, bucket_id(amount, step["bits"] + 4), 1.0)
    else:
        at = put(out, at, field, id_, 1.0)
        if kind != INTEGER:
            return at
        if step["bits"]:
            at = put(out, at, field, bucket_id(amount, step["bits"]), 1.0)
    return put(out, at, field, bucket_id(amount, 0), 1.0)


@inline
def _put_short_cells(
    out: Out, at: int, field: int, plan: Array, short: Array, first_cell: int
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
        put(out, at, field, short[_ID, cell], 1.0)
        put(out, at + 1, field, short[_RANGE, cell], 1.0)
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
    times: Array,
    plan: Array,
    crosses: Array,
    style: int,
    spare: Array,
    short: Array,
    offsets: Array,
    out: Out,
) -> tuple[int, int]:
    """Fill `out`, which is fields, IDs and values, with as many whole rows as fit.

    Field f comes from `plan[f]`, and the fields after those from the rows of `crosses`, which
    are padded with -1. `times` has the seconds of each row's columns of times, or NaN.
    `short` is working space, 3 by the cells of some rows. Returns the rows written,
    and the field of an ambiguous number in the next row or NO_FAULT.
    """
    for step in plan:
        is_count = step["role"] == AS_INTEGER and step["bits"] == 0
        step["needs"] = _WORD if step["role"] == AS_ID else _COUNT_OR_EMPTY if is_count else _NEVER
        step["size"] = 1
    width, room = spans.shape[1], len(out[1]) - MAX_PER_CELL * len(plan)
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
            role = step["role"]
            if role == AS_ID or (role == AS_TIME and math.isnan(times[row, step["time"]])):
                at = put(out, at, field, text_id(text, start, end), 1.0)
            elif role == AS_TIME:
                at = _put_time(out, at, field, times[row, step["time"]], step["bits"] > 0)
            elif role >= AS_MULTI:
                if role == AS_MULTI:
                    at = _put_values(out, at, room, field, text, start, end, step["separator"])
                elif role == AS_VECTOR:
                    at = _put_vector(out, at, room, field, text, start, end, step["bits"])
                else:
                    start = spans[row, step["column"], 0]  # A leading space tells from a scale.
                    at = put_tokens(out, at, room, field, text, start, end)
                if not 0 <= at <= room:
                    return row, NO_FAULT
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
