"""What a cell's text means: its ID, and its number if it is one.

Saved models depend on `text_id` and `bucket_id`, so they never change.
"""

from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.words import (
    NO,
    YES,
    ZERO,
    byte_at,
    cell_at,
    float_bits,
    holds_byte,
    word_at,
)
from manyhot.kernels.compiler.jit import inline, kernel, subroutine
from manyhot.kernels.compiler.simd import bitmask, load, lowest_bit
from manyhot.kernels.cpu.hashing import GOLDEN, combine, mix

EMPTY, TEXT, INTEGER, DECIMAL, AMBIGUOUS = range(5)
# How to read a comma or a point in a number. The first two never take a point for grouping.
COMMA_UNKNOWN, COMMA_IS_DECIMAL, POINT_GROUPS, COMMA_GROUPS = range(4)
MAX_NUMBER_LENGTH = 64
_EXACT_DIGITS = 15

_ZERO, _POINT, _COMMA, _MINUS, _PLUS, _E, _SPACE, _APOSTROPHE, _DOLLAR = b"0.,-+e '$"
_COLON, _ONE, _FIVE, _S, _SQUARE, _END_SQUARE, _ROUND, _END_ROUND = b":15s[]()"
_DAYS = np.uint64(int.from_bytes(b" day", "little"))
_TEENS_EXPONENT = np.uint64(int.from_bytes(b"E+1", "little"))
_ISO_START, _ISO_DAYS, _ISO_CLOCK, _ISO_HOURS, _ISO_MINUTES, _ISO_SECONDS = b"PDTHMS"
_PERCENT, _SLASH, _T = b"%/T"
_SECONDS_IN_DAY = 86_400
# The ways in which tools write a missing value.
_MISSING_WORDS = b"NA N/A n/a NaN nan NAN NaT null Null NULL None <NA> #N/A \\N".split()
_NO_BREAK, _NARROW, _EURO, _POUND = (
    np.uint64(int.from_bytes(sign.encode(), "little")) for sign in "\xa0\u202f€£"
)
_TRUE, _FALSE = (np.uint64(int.from_bytes(word, "little")) for word in (b"true", b"false"))
_LOWER_CASE = np.uint64(0x2020202020)
_ZEROS = np.uint64(0x3030303030303030)
_TEN = np.uint64(10)
_BUCKET_SALT = np.uint64(0xD6E8FEB86659FD93)
_POWERS_OF_TEN = np.array([10.0**exponent for exponent in range(309)])


@inline
def word_id(word: np.uint64, length: int) -> np.uint64:
    """The ID of a text of at most eight bytes, and the first step for a longer one."""
    return mix(np.uint64(length + 1) * GOLDEN ^ word)


with np.errstate(over="ignore"):
    TRUE_ID, FALSE_ID = word_id(_TRUE, 4).view(np.int64), word_id(_FALSE, 5).view(np.int64)
    ZERO_ID, ONE_ID = (word_id(np.uint64(digit), 1).view(np.int64) for digit in b"01")
    EMPTY_ID = word_id(np.uint64(0), 0)
    MISSING_IDS = np.array(
        [word_id(np.uint64(int.from_bytes(x, "little")), len(x)) for x in (b"", *_MISSING_WORDS)]
    )


@inline
def is_missing(id_: np.uint64) -> bool:
    found = False
    for place in range(len(MISSING_IDS)):
        found |= MISSING_IDS[place] == id_
    return found


@inline
def is_rounded_id(text: Array, start: int, end: int) -> bool:
    """Whether a cell is like 1.2345e+18, as a float of 16 to 20 digits is written."""
    if end - start < len("1.2e+18") or byte_at(text, end - 3) != _PLUS:
        return False
    has_exponent = byte_at(text, end - 4) | 32 == _E and byte_at(text, end - 2) == _ONE
    point = start + 1 + (byte_at(text, start) == _MINUS)
    has_point = byte_at(text, point) == _POINT or byte_at(text, point) == _COMMA
    return has_exponent and has_point and _FIVE <= byte_at(text, end - 1) <= _ZERO + 9


@inline
def _is_rounded_by_spreadsheet(text: Array, start: int, end: int) -> bool:
    """Whether a cell is like 4.00638E+12. A spreadsheet shows 12 to 15 digits in this way."""
    if not len("1.23E+11") <= end - start <= len("1.23456E+11"):
        return False
    has_exponent = word_at(text, end - 4, 3) == _TEENS_EXPONENT
    has_point = byte_at(text, start + 1) in (_POINT, _COMMA)
    return bool(has_exponent and has_point and _ONE <= byte_at(text, end - 1) < _FIVE)


@inline
def has_lost_digits(step: Any, text: Array, start: int, end: int) -> bool:
    """Whether a column's rules refuse a cell as a rounded ID."""
    if step["exact_ids"] and is_rounded_id(text, start, end):
        return True
    return bool(step["spreadsheet_rounding"] and _is_rounded_by_spreadsheet(text, start, end))


@subroutine
def is_date(text: Array, start: int, end: int) -> bool:
    """Whether a cell is like 2024-03-05, 5/3/2024 or 05.03.2024, perhaps with a clock after it."""
    first = _skip_digits(text, start, end)
    second = _skip_digits(text, first + 1, end)
    third = _skip_digits(text, second + 1, end)
    mark = byte_at(text, first)
    if second >= end or byte_at(text, second) != mark:
        return False
    # With points and no zeros to pad it, it is likelier a version.
    has_marks = mark in (_MINUS, _SLASH) or (mark == _POINT and third - start == len("05.03.2024"))
    day, year = min(first - start, third - second - 1), max(first - start, third - second - 1)
    has_lengths = 1 <= day <= 2 and 1 <= second - first - 1 <= 2 and year == 4
    return has_marks and has_lengths and (third == end or byte_at(text, third) in (_SPACE, _T))


@inline
def may_be_interval(text: Array, start: int, end: int) -> bool:
    first = byte_at(text, start)
    return ((first == _ROUND) | (first == _SQUARE)) & (end - start > len("(0, )"))


@subroutine
def interval_id(text: Array, start: int, end: int) -> np.uint64:
    """pandas writes (0, 10] as (0.0, 10.0] beside a missing value, so each end is hashed alone."""
    comma = start
    while comma < end - 2 and not (
        byte_at(text, comma) == _COMMA and byte_at(text, comma + 1) == _SPACE
    ):
        comma += 1
    last = byte_at(text, end - 1)
    if comma == end - 2 or (last != _END_ROUND and last != _END_SQUARE):
        return text_id(text, start, end)
    id_ = np.uint64(256 * byte_at(text, start) + last)
    for left, right in ((start + 1, comma), (comma + 2, end - 1)):
        id_ = combine(id_, text_id(text, left, right))
    return id_


@inline
def is_plain_word(word: np.uint64, length: int) -> bool:
    """Whether `word_id` alone gives the ID of a cell, trimmed or not."""
    truth = (word | _LOWER_CASE == _TRUE | _LOWER_CASE) | (word | _LOWER_CASE == _FALSE)
    return bool((length <= 8) & ~(holds_byte(word, _SPACE) | holds_byte(word, _POINT) | truth))


@inline
def text_id(text: Array, start: int, end: int) -> np.uint64:
    """Hash a trimmed cell. Tools respell 7 as 7.0 and true as TRUE, so those hash alike."""
    points = bitmask(load(text, start, 32) == _POINT) & ~(
        ~np.uint64(0) << np.uint64(min(end - start, 32))
    )
    if (points != 0) & (byte_at(text, max(end - 1, 0)) == _ZERO):
        start, end = _without_zero_fraction(text, start, end)
    length = end - start
    word = word_at(text, start, length)
    lower = word | (_LOWER_CASE >> np.uint64(8 * (length == 4)))
    if ((length == 4) & (lower == _TRUE)) | ((length == 5) & (lower == _FALSE)):
        word = lower
    state = word_id(word, length)
    while end - start > 8:
        start += 8
        state = mix(state ^ word_at(text, start, end - start))
    return state


@inline
def _without_zero_fraction(text: Array, start: int, end: int) -> tuple[int, int]:
    first = start + (byte_at(text, start) == _MINUS)
    point = _skip_digits(text, first, end)
    if point == first or byte_at(text, point) != _POINT:
        return start, end
    for position in range(point + 1, end):
        if byte_at(text, position) != _ZERO:
            return start, end
    return (first if point == first + 1 and byte_at(text, first) == _ZERO else start), point


@inline
def _skip_digits(text: Array, start: int, end: int) -> int:
    position = start
    while position < end:
        window = load(text, position, 32)
        others = np.uint64(bitmask((window < _ZERO) | (window > _ZERO + 9)))
        if others:
            return min(position + lowest_bit(others), end)
        position += 32
    return max(min(position, end), start)


@inline
def bucket_id(amount: float, bits: int) -> np.uint64:
    """The ID of the range that holds `amount`, with 2**bits ranges to each doubling."""
    return mix(
        _BUCKET_SALT
        + np.uint64((float_bits(np.float32(amount) + np.float32(0)) >> (23 - bits)) * 32 + bits)
    )


@inline
def short_count(word: np.uint64, length: int) -> tuple[bool, int]:
    """Whether a cell is empty or up to eight plain digits, and their value, without a branch."""
    half = np.uint64(4 * (8 - min(length, 8)))
    digits = (word ^ _ZEROS) << half << half
    stray = (digits | (digits + np.uint64(0x0606060606060606))) & np.uint64(0xF0F0F0F0F0F0F0F0)
    padded = (length > 1) & (word & np.uint64(0xFF) == _ZERO)
    # Neighbours merge into numbers of two digits, then four, then eight.
    digits = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(100) + (digits >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    digits = (digits * np.uint64(10000) + (digits >> np.uint64(32))) & np.uint64(0xFFFFFFFF)
    return (stray == 0) & (length <= 8) & (not padded), int(np.int64(digits))


@inline
def _space_length(text: Array, position: int) -> int:
    """The bytes of a space here, plain, no-break or narrow, or of an apostrophe."""
    word = word_at(text, position, 3)
    plain = byte_at(text, position) == _SPACE or byte_at(text, position) == _APOSTROPHE
    return 1 if plain else 2 if word & np.uint64(0xFFFF) == _NO_BREAK else 3 * (word == _NARROW)


@inline
def _without_currency(text: Array, start: int, end: int) -> tuple[int, int]:
    word = word_at(text, start, min(end - start, 3))
    if end - start > 3 and word_at(text, end - 3, 3) == _EURO:
        end -= 3
        end -= (
            2 if _space_length(text, max(end - 2, start)) == 2 else byte_at(text, end - 1) == _SPACE
        )
    elif word == _EURO or word & np.uint64(0xFFFF) == _POUND or byte_at(text, start) == _DOLLAR:
        start += 3 if word == _EURO else 1 if byte_at(text, start) == _DOLLAR else 2
    return start, end


@inline
def _respell(text: Array, start: int, end: int, style: int, out: Array) -> int:
    """Copy a number with a point for decimals and no grouping. Returns its length.

    That is 0 if the marks fit no number, and -1 if a comma could be either kind of mark.
    """
    start, end = _without_currency(text, start, end)
    first = start + (byte_at(text, start) == _MINUS or byte_at(text, start) == _PLUS)
    group = _POINT if style == POINT_GROUPS else _COMMA
    whole_end, groups = _skip_digits(text, first, end), 0
    if 1 <= whole_end - first <= 3 and byte_at(text, first) != _ZERO:
        while whole_end < end:
            marked = byte_at(text, whole_end) == group
            digits = whole_end + (1 if marked else _space_length(text, whole_end))
            if digits == whole_end or _skip_digits(text, digits, end) != digits + 3:
                break
            whole_end, groups = digits + 3, groups + marked
    if (
        groups == 1
        and byte_at(text, whole_end - 4) == group
        and whole_end == end
        and style <= COMMA_IS_DECIMAL
    ):
        if style == COMMA_UNKNOWN:
            return -1
        whole_end, groups = whole_end - 4, 0
    length = 0
    for position in range(start, end):
        byte = byte_at(text, position)
        if first <= position < whole_end and not 0 <= byte - _ZERO <= 9:
            continue
        if position == whole_end and byte == _COMMA:
            if style == COMMA_GROUPS or (groups and group == _COMMA):
                return 0
            byte = _POINT
        out[length] = byte
        length += 1
    return length


@inline
def _with_digits(value: float, text: Array, start: int, end: int, exact: int) -> tuple[float, bool]:
    """`value` with these digits after it, and whether any of them is not 0.

    The first `exact` are taken eight at a time. Later ones are rounded one by one.
    """
    all_digits = 0
    while start < end:
        length = max(min(end - start, 8, exact), 1)
        digits = short_count(word_at(text, start, length), length)[1]
        value = value * _POWERS_OF_TEN[np.uint64(length)] + digits
        all_digits |= digits
        start += length
        exact -= length
    return value, all_digits != 0


@subroutine
def parse_number(text: Array, start: int, end: int, may_be_code: bool) -> tuple[int, float]:
    """With `may_be_code`, spellings that IDs have more often than numbers count as text."""
    negative = byte_at(text, start) == _MINUS
    first = start + (negative or byte_at(text, start) == _PLUS)
    point = last = _skip_digits(text, first, end)
    if point < end and byte_at(text, point) == _POINT:
        last = _skip_digits(text, point + 1, end)
    # Leading zeros mark a code, such as 007.
    padded = may_be_code and point - first > 1 and byte_at(text, first) == _ZERO
    if last - first <= (last > point) or padded or end - start > MAX_NUMBER_LENGTH:
        return TEXT, 0.0

    exponent = 0
    if last < end:
        sign = byte_at(text, last + 1)
        signed = (sign == _MINUS) | (sign == _PLUS)
        digits = last + 1 + signed
        well_formed = digits < end <= digits + 3 and _skip_digits(text, digits, end) == end
        # Without a point or a sign, 1234e5 is likelier a hexadecimal ID than a number.
        like_code = may_be_code and not (signed or last > point)
        if byte_at(text, last) | 32 != _E or not well_formed or like_code:
            return TEXT, 0.0
        for position in range(digits, end):
            exponent = exponent * 10 + byte_at(text, position) - _ZERO
        exponent = -exponent if sign == _MINUS else exponent

    value = _with_digits(0.0, text, first, point, _EXACT_DIGITS)[0]
    value, has_fraction = _with_digits(value, text, point + 1, last, _EXACT_DIGITS - point + first)
    kind = DECIMAL if (last < end) | has_fraction else INTEGER
    exponent -= max(last - point - 1, 0)
    scale = _POWERS_OF_TEN[min(abs(exponent), 308)]
    value = value * scale if exponent >= 0 else value / scale
    return kind, -value if negative else value


@inline
def write_integer(value: int, out: Array, start: int) -> int:
    """Returns the end of the text."""
    rest = np.uint64(-value if value < 0 else value)
    out[np.uint64(start)], first = _MINUS, start + (value < 0)
    end, power = first + 1, _TEN
    while rest >= power:
        end, power = end + 1, power * _TEN
    for position in range(end - 1, first - 1, -1):
        out[np.uint64(position)], rest = np.uint64(_ZERO) + rest % _TEN, rest // _TEN
    return end


@subroutine
def _iso_seconds(text: Array, start: int, end: int) -> float:
    """A duration after its P, as JSON writers give it: `T4M13.5S` or `-1DT23H`. Else NaN."""
    seconds = np.nan
    has_clock = False
    for position in range(start, end):
        byte = byte_at(text, position)
        if byte < _ISO_DAYS:
            continue
        if byte == _ISO_CLOCK and position == start and not has_clock:
            has_clock = True
        else:
            # Before the clock, M is a month, which has no one length.
            of_clock = (
                3600 * (byte == _ISO_HOURS) + 60 * (byte == _ISO_MINUTES) + (byte == _ISO_SECONDS)
            )
            unit = of_clock if has_clock else _SECONDS_IN_DAY * (byte == _ISO_DAYS)
            kind, amount = parse_number(text, start, position, NO)
            if not unit or (kind != INTEGER and kind != DECIMAL):
                return np.nan
            seconds = amount * unit + (0.0 if np.isnan(seconds) else seconds)
        start = position + 1
    return seconds if start == end else np.nan


@subroutine
def _duration_seconds(text: Array, start: int, end: int) -> float:
    """Of `-1 days +23:59:57.5`, `2 days`, `0:00:05` or `PT5S`. Else NaN."""
    is_negative = byte_at(text, start) == _MINUS
    if byte_at(text, start + is_negative) == _ISO_START:
        return _iso_seconds(text, start + is_negative + 1, end) * (1 - 2 * is_negative)
    seconds = 0.0
    stop = _skip_digits(text, start + is_negative, end)
    if word_at(text, stop, min(end - stop, 4)) == _DAYS:
        kind, days = parse_number(text, start, stop, NO)
        seconds = days * _SECONDS_IN_DAY if kind == INTEGER else np.nan
        start = stop + 4
        for mark in (_S, _COMMA, _SPACE, _PLUS):
            start += start < end and byte_at(text, start) == mark
        if start == end:
            return seconds
    hours_end = _skip_digits(text, start, end)
    has_colons = byte_at(text, hours_end) == _COLON and byte_at(text, hours_end + 3) == _COLON
    if not has_colons or hours_end + len(":00:00") > end:
        return np.nan
    parts = (start, hours_end, 3600), (hours_end + 1, hours_end + 3, 60), (hours_end + 4, end, 1)
    for left, right, unit in parts:
        kind, amount = parse_number(text, left, right, NO)
        seconds += amount * unit if kind != TEXT else np.nan
    return seconds


@subroutine
def _read_percentage(
    text: Array, start: int, end: int, style: int, spare: Array
) -> tuple[int, float]:
    """The kind and the share of a cell that ends in its sign."""
    end -= 1 + (byte_at(text, end - 2) == _SPACE)
    length = _respell(text, start, end, style, spare) if end > start else 0
    if length <= 0:
        return (AMBIGUOUS if length < 0 else TEXT), 0.0
    kind, amount = parse_number(spare, ZERO, length, NO)
    if kind == TEXT or not abs(amount) < 1e15:
        return TEXT, 0.0
    return (DECIMAL if amount % 100 else INTEGER), amount / 100


@subroutine
def read_number(
    text: Array, start: int, end: int, style: int, spare: Array, knows_units: bool
) -> tuple[int, float, np.uint64]:
    """A trimmed cell's kind, its amount, and its ID. `spare` is room for one padded number.

    With `knows_units`, a duration is its number of seconds, and a percentage its share.
    """
    if style != POINT_GROUPS:
        # Most numbers need no respelling.
        kind, amount = parse_number(text, start, end, YES)
        if kind == INTEGER or (kind == DECIMAL and amount != np.floor(amount)):
            return kind, amount, text_id(text, start, end)
    length = _respell(text, start, end, style, spare) if 0 < end - start <= MAX_NUMBER_LENGTH else 0
    if length > 0:
        kind, amount = parse_number(spare, ZERO, length, YES)
        if kind == DECIMAL and 1 <= abs(amount) < 1e15 and amount == np.floor(amount):
            kind, length = INTEGER, write_integer(int(amount), spare, 0)  # as 6.74E+02 is
        if kind != TEXT:
            return kind, amount, text_id(spare, 0, length)
    if knows_units and 1 < end - start <= MAX_NUMBER_LENGTH and byte_at(text, end - 1) == _PERCENT:
        kind, amount = _read_percentage(text, start, end, style, spare)
        if kind != TEXT:
            length = write_integer(int(amount), spare, 0)
            return (
                kind,
                amount,
                text_id(spare, 0, length) if kind == INTEGER else text_id(text, start, end),
            )
    if knows_units and end - start >= len("P1D"):
        seconds = _duration_seconds(text, start, end)
        if abs(seconds) < 1e15:
            length = write_integer(int(seconds), spare, 0)
            if seconds == np.floor(seconds):
                return INTEGER, seconds, text_id(spare, 0, length)
            return DECIMAL, seconds, text_id(text, start, end)
    return (
        (AMBIGUOUS if length < 0 else TEXT if end > start else EMPTY),
        0.0,
        text_id(text, start, end),
    )


@kernel
def read_column(
    text: Array,
    spans: Array,
    column: int,
    style: int,
    may_be_code: bool,
    spare: Array,
    kinds: Array,
    amounts: Array,
    ids: Array,
) -> None:
    """`read_number` for one column of every row."""
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, column)
        word = word_at(text, start, end - start)
        is_count, count = short_count(word, end - start)
        if is_count:
            kinds[row] = INTEGER if end > start else EMPTY
            amounts[row], ids[row] = count, word_id(word, end - start)
        else:
            found = read_number(text, start, end, style, spare, YES)
            kinds[row], amounts[row], ids[row] = found
            if kinds[row] == TEXT and not may_be_code:
                kinds[row], amounts[row] = parse_number(text, start, end, NO)


@kernel
def read_ids(text: Array, spans: Array, column: int, ids: Array) -> None:
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, column)
        ids[row] = text_id(text, start, end)
