"""Features from cells of many values: lists of IDs, vectors, and lists of amounts."""

import math
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.characters import plain_text
from manyhot.data.kernels.items import (
    PLAIN,
    next_item,
    open_list,
    plain_item,
    replace_half_characters,
    unescape,
)
from manyhot.data.kernels.tokens import MAX_VALUE, Out, put, put_tokens
from manyhot.data.kernels.values import (
    DECIMAL,
    EMPTY_ID,
    FALSE_ID,
    INTEGER,
    TEXT,
    TRUE_ID,
    bucket_id,
    has_lost_digits,
    is_missing,
    parse_number,
    read_number,
    text_id,
)
from manyhot.data.kernels.words import NO, YES, ZERO, cell_at
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu.hashing import combine

# What a function returns in place of the new end of `out`.
NO_ROOM, AMBIGUOUS_NUMBER, ROUNDED_ID, UNEVEN_VECTOR, NOT_A_NUMBER = range(-1, -6, -1)
DATE_AMONG_NUMBERS = -6
_PLACE_SALT = np.uint64(0xA0761D6478BD642F)


def place_ids(length: int) -> Array:
    """The ID of each number of a vector."""
    with np.errstate(over="ignore"):
        ids = [combine(_PLACE_SALT, place) for place in range(length)]
    return np.array(ids, np.uint64).view(np.int64)


@kernel
def _put_pieces(
    out: Out,
    at: int,
    room: int,
    field: int,
    step: Any,
    text: Array,
    start: int,
    end: int,
    spare: Array,
) -> int:
    while start < end:
        left, right, start = plain_item(text, start, end, step["separator"])
        if at > room:
            return NO_ROOM
        value = text
        if step["plain_punctuation"]:
            value, left, right = plain_text(text, left, right, spare)
        if has_lost_digits(step, value, left, right):
            return ROUNDED_ID
        if left < right:
            at = put(out, at, field, text_id(value, left, right), 1.0)
    return at


@kernel
def put_ids(
    out: Out,
    at: int,
    room: int,
    field: int,
    step: Any,
    text: Array,
    start: int,
    end: int,
    spare: Array,
) -> int:
    """The IDs of a list, which together have weight 1."""
    first = at
    style, start, end = open_list(text, start, end, step["separator"], step["written_lists"])
    if style == PLAIN:
        at = _put_pieces(out, at, room, field, step, text, start, end, spare)
        start = end
    while start < end and at >= 0:
        left, right, start, is_quoted = next_item(text, start, end, style, step["separator"])
        if is_quoted and step["half_characters"]:
            replace_half_characters(text, left, right)
        length = unescape(text, left, right, spare) if is_quoted else 0
        if length:
            at = _put_pieces(out, at, room, field, step, spare, ZERO, length, spare)
        elif is_quoted or not is_missing(text_id(text, left, right)):
            at = _put_pieces(out, at, room, field, step, text, left, right, spare)
    if at == first:
        at = put(out, at, field, EMPTY_ID, 1.0)
    for place in range(first, at):
        out[2][place] = 1 / (at - first)
    return at


@kernel
def put_pairs(
    out: Out, at: int, room: int, field: int, step: Any, text: Array, start: int, end: int
) -> int:
    """`name:value` tokens with a separator of their own."""
    while start < end and at >= 0:
        left, right, start = plain_item(text, start, end, step["separator"])
        at = put_tokens(out, at, room, field, text, left, right, step["vw_tokens"])
    return at


@kernel
def put_sizes(
    out: Out, at: int, room: int, field: int, step: Any, text: Array, start: int, end: int
) -> int:
    """Each place in the list is an amount of its own."""
    first = at
    place = np.uint64(0)
    style, start, end = open_list(text, start, end, step["separator"], step["written_lists"])
    last = end if step["missing_words"] and start < end else end - 1
    while start <= last:
        left, right, start, _ = next_item(text, start, end, style, step["separator"])
        if at > room:
            return NO_ROOM
        kind, amount = parse_number(text, left, right, NO)
        if kind == TEXT:
            id_ = text_id(text, left, right)
            id_ = EMPTY_ID if step["missing_words"] and is_missing(id_) else id_
            at = put(out, at, field, combine(place, id_), 1.0)
        else:
            at = put(out, at, field, combine(place, bucket_id(amount, step["bits"] + 2)), 1.0)
            at = put(out, at, field, combine(place, bucket_id(amount, 0)), 1.0)
        place += np.uint64(1)
    # A long list must not drown the other columns.
    for feature in range(first, at):
        out[2][feature] = min(1.0, 4 / math.sqrt(at - first))
    return at


@kernel
def item_amount(text: Array, start: int, end: int, style: int, spare: Array) -> float:
    """A vector's number: NaN if it is missing, and infinite if it is no number."""
    kind, amount = parse_number(text, start, end, NO)
    if kind == TEXT:
        kind, amount, id_ = read_number(text, start, end, style, spare, YES)
        if np.int64(id_) == TRUE_ID or np.int64(id_) == FALSE_ID:
            return 1.0 if np.int64(id_) == TRUE_ID else 0.0
        if kind != INTEGER and kind != DECIMAL:
            return math.nan if is_missing(id_) else math.inf
    # So that a number is the same whether it came as float32, or widened, or as text.
    return float(np.float32(amount))


@inline
def _soft_clipped(value: float) -> float:
    """An outlier counts by its logarithm."""
    if abs(value) <= MAX_VALUE:
        return value
    return math.copysign(MAX_VALUE + math.log1p(abs(value) - MAX_VALUE), value)


@kernel
def put_vector(
    out: Out,
    at: int,
    room: int,
    field: int,
    step: Any,
    text: Array,
    start: int,
    end: int,
    standards: Array,
    number_style: int,
    spare: Array,
) -> int:
    """Each place's number is its feature's value. `standards` has each one's centre and scale."""
    style, start, end = open_list(text, start, end, step["separator"], step["written_lists"])
    if start == end or is_missing(text_id(text, start, end)):
        return put(out, at, field, EMPTY_ID, 1.0)
    if at + len(standards) > room:
        return NO_ROOM
    for place in range(len(standards)):
        if start > end:
            return UNEVEN_VECTOR
        left, right, start, _ = next_item(text, start, end, style, step["separator"])
        amount = item_amount(text, left, right, number_style, spare)
        id_ = combine(_PLACE_SALT, place)
        if math.isinf(amount):
            return NOT_A_NUMBER
        if math.isnan(amount):
            at = put(out, at, field, combine(id_, EMPTY_ID), 1 / math.sqrt(len(standards)))
        elif amount != standards[place, 0]:
            value = (amount - standards[place, 0]) / standards[place, 1]
            at = put(out, at, field, id_, _soft_clipped(value))
    return at if start > end else UNEVEN_VECTOR


@kernel
def find_items(
    text: Array, spans: Array, column: int, separator: int, items: Array, counts: Array
) -> int:
    """Where the values of a column's cells start and end. Returns how many cells' values fit."""
    found = 0
    for cell in range(len(spans)):
        start, end = cell_at(text, spans, cell, column)
        style, start, end = open_list(text, start, end, separator, YES)
        first = found
        is_empty = start == end
        while start <= end and not is_empty:
            if found == len(items):
                return cell
            left, right, start, _ = next_item(text, start, end, style, separator)
            items[found, 0], items[found, 1] = left, right
            found += 1
        counts[cell] = found - first
    return len(spans)


@kernel
def read_amounts(text: Array, items: Array, style: int, spare: Array, amounts: Array) -> None:
    for item in range(len(items)):
        start, end = int(np.int64(items[item, 0])), int(np.int64(items[item, 1]))
        amounts[item] = item_amount(text, start, end, style, spare)
