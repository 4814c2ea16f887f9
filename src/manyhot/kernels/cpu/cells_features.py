"""Turn rows of cells into (field, ID, value) features."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.hashing import combine
from manyhot.kernels.cpu.jit import inline, kernel
from manyhot.kernels.cpu.text_values import (
    AMBIGUOUS,
    DECIMAL,
    INTEGER,
    bucket_id,
    read_number,
    short_count,
    text_id,
    word_id,
)
from manyhot.kernels.cpu.text_words import byte_at, trimmed, word_at

AS_ID, AS_INTEGER, AS_AMOUNT, AS_MULTI = range(4)
# `first` and `last` are working space: the features that crosses take from the present row.
PLAN = np.dtype([(name, "i8") for name in ("column", "role", "separator", "bits", "first", "last")])
# An amount has no exact ID, and gets ranges this many bits finer than its column's instead.
_FINER_BITS = (1, 4)
MAX_PER_CELL = 3
NO_FAULT = -1


@inline
def _put(out: tuple[Array, Array, Array], at: int, field: int, id_: np.uint64, value: float) -> int:
    place = np.uint64(at)
    out[0][place], out[1][place], out[2][place] = field, id_, value
    return at + 1


@inline
def _put_values(
    out: tuple[Array, Array, Array],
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
def _put_cross(
    out: tuple[Array, Array, Array], at: int, field: int, plan: Array, members: Array
) -> int:
    """Write every combination of the members' features. Returns -1 if they do not fit."""
    combinations = 1
    for member in members:
        if member >= 0:
            combinations *= plan[member]["last"] - plan[member]["first"]
            if at + combinations > len(out[1]):
                return -1
    for combination in range(combinations):
        id_, value, rest = np.uint64(0), 1.0, combination
        for member in members:
            if member >= 0:
                choice, size = plan[member]["first"], plan[member]["last"] - plan[member]["first"]
                if size > 1:
                    choice, rest = choice + rest % size, rest // size
                id_, value = combine(id_, out[1][choice]), value * out[2][choice]
        at = _put(out, at, field, id_, value)
    return at


@kernel
def write_features(
    text: Array,
    spans: Array,
    plan: Array,
    crosses: Array,
    style: int,
    spare: Array,
    offsets: Array,
    out: tuple[Array, Array, Array],
) -> tuple[int, int]:
    """Fill `out`, which is fields, IDs and values, with as many whole rows as fit.

    Field f comes from `plan[f]`, and the fields after those from the rows of `crosses`, which
    are padded with -1. Returns the rows written, and the field of an ambiguous number in the
    next row or NO_FAULT.
    """
    room = len(out[1]) - MAX_PER_CELL * len(plan)
    at = offsets[0] = 0
    for row in range(len(spans)):
        if at > room:
            return row, NO_FAULT
        for field in range(len(plan)):
            step = plan[field]
            span = spans[row, np.uint64(step["column"])]
            start, end = trimmed(text, int(np.int64(span[0])), int(np.int64(span[1])))
            step["first"], step["last"] = at, at + 1
            if step["role"] == AS_ID:
                at = _put(out, at, field, text_id(text, start, end), 1.0)
                continue
            if step["role"] == AS_MULTI:
                if at + (end - start) // 2 > room:
                    return row, NO_FAULT
                at = step["last"] = _put_values(out, at, field, text, start, end, step["separator"])
                continue

            word = word_at(text, start, end - start)
            is_count, count = short_count(word, end - start)
            if is_count and step["role"] == AS_INTEGER:
                at = _put(out, at, field, word_id(word, end - start), 1.0)
                # Empty cells come at random, so their range is written and then taken back.
                at = _put(out, at, field, bucket_id(count, 0), 1.0) - (start == end)
                if step["bits"]:
                    at = _put(out, at, field, bucket_id(count, step["bits"]), 1.0) - (start == end)
                continue
            kind, amount, id_ = read_number(text, start, end, style, spare)
            if kind == AMBIGUOUS:
                return row, field
            is_amount = kind == DECIMAL or (kind == INTEGER and step["role"] == AS_AMOUNT)
            if not is_amount:
                at = _put(out, at, field, id_, 1.0)
            if is_amount or kind == INTEGER:
                at = _put(out, at, field, bucket_id(amount, 0), 1.0)
            if is_amount:
                for finer in _FINER_BITS:
                    at = _put(out, at, field, bucket_id(amount, step["bits"] + finer), 1.0)
                step["first"], step["last"] = at - 2, at - 1
            elif kind == INTEGER and step["bits"]:
                at = _put(out, at, field, bucket_id(amount, step["bits"]), 1.0)
        for cross in range(len(crosses)):
            at = _put_cross(out, at, len(plan) + cross, plan, crosses[cross])
            if at < 0:
                return row, NO_FAULT
        offsets[row + 1] = at
    return len(spans), NO_FAULT
