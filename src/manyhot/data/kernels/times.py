"""Read dates and times in their common spellings, as the clocks of one zone show them.

A zone is a table of the Unix times at which its offset from UTC changes, each with the new offset.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.values import is_rounded_id, parse_number
from manyhot.data.kernels.words import NO, byte_at, cell_at, word_at
from manyhot.kernels.compiler.jit import inline, kernel

# What the text alone may leave open: 01/02/2024, and whether 2014102100 ends in an hour.
# Under NO_DIGITS, a cell of digits or of a clock alone is no time.
ANY_ORDER, DAY_FIRST, MONTH_FIRST, WITH_HOUR, NO_DIGITS = range(5)
NEEDS_ORDER = 3
MAX_PARTS = 12
_MAX_LENGTH = 64
# As in 20240305T134500.
_DIGITS_OF_DATE, _DIGITS_OF_CLOCK = 8, 6
_MONTHS = np.frombuffer(b"janfebmaraprmayjunjulaugsepoctnovdec", np.uint8).copy()
_ZERO, _POINT, _COLON, _SLASH, _DASH, _PLUS, _A, _M, _P, _Z = b"0.:/-+ampz"
_T, _SPACE = b"T "
_VALUE, _DIGITS, _MARK = range(3)
# The names of zones, by their hours from UTC. CST and IST each stand for several, and are left out.
_ZONE_NAMES = {
    -8: "PST",
    -7: "PDT MST",
    -6: "MDT",
    -5: "EST CDT",
    -4: "EDT",
    0: "Z UT UTC GMT WET",
    1: "CET WEST BST",
    2: "CEST EET",
    3: "EEST MSK",
    8: "HKT SGT AWST",
    9: "JST KST",
    10: "AEST",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_NAMED_OFFSETS = np.array(
    [
        (int.from_bytes(name.encode(), "little"), 3600 * hours)
        for hours, names in _ZONE_NAMES.items()
        for name in names.split()
    ]
)
_NO_TIME = np.nan, np.nan, ANY_ORDER
# Spreadsheets count days.
_SERIAL_1970, _SERIAL_2100 = 25_569, 73_051


@inline
def _seconds(year: int, month: int, day: int, hour: int, minute: int, second: int) -> float:
    leap = (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0))
    last = 28 + leap if month == 2 else 30 + (month + month // 8) % 2
    valid = (1000 <= year <= 9999) & (1 <= month <= 12) & (1 <= day <= last)
    if not valid or hour > 24 or minute > 59 or second > 60:
        return np.nan
    # Years that start in March put the leap day last.
    year -= month <= 2
    days = 365 * year + year // 4 - year // 100 + year // 400
    days += (153 * ((month + 9) % 12) + 2) // 5 + day - 719469
    return float(((days * 24 + hour) * 60 + minute) * 60 + second)


@inline
def _from_digits(value: int, digits: int, order: int) -> tuple[float, float]:
    """Unix time in seconds or their thousandths, or YYYYMMDD and its longer forms."""
    if order == WITH_HOUR and digits == 8:
        value, digits = value + 2_000_000_000, 10
    if digits == 8 or digits == 12 or digits == 14 or (digits == 10 and order == WITH_HOUR):
        value *= 10 ** (14 - digits)
        date, clock = value // 10**6, value % 10**6
        year, month, day = date // 10**4, date // 100 % 100, date % 100
        return _seconds(year, month, day, clock // 10**4, clock // 100 % 100, clock % 100), np.nan
    if digits == 9 or (digits >= 10 and digits % 3 == 1 and value > 0):
        return float(value // 10 ** max(digits - 10, 0)), 0.0
    return np.nan, np.nan


@inline
def _from_float(text: Array, start: int, end: int) -> float:
    """Unix time in microseconds or nanoseconds that has passed through a float."""
    amount = parse_number(text, start, end, NO)[1]
    per_millisecond = 1e6 if amount >= 1e18 else 1e3
    milliseconds = np.floor(amount / per_millisecond + 0.5)
    return milliseconds // 1000 if 1e12 <= milliseconds < 1e13 else np.nan


@inline
def _digits_at(text: Array, position: int, end: int) -> tuple[int, int]:
    value = 0
    while position < end and 0 <= byte_at(text, position) - _ZERO <= 9:
        value = value * 10 + byte_at(text, position) - _ZERO
        position += 1
    return value, position


@inline
def _offset_at(text: Array, start: int, end: int) -> tuple[int, int]:
    """The seconds in 09:30, 0930 or 9, and where that ends."""
    hours, position = _digits_at(text, start, end)
    minutes = 0
    if position - start > 2:
        hours, minutes = hours // 100, hours % 100
    elif position < end and byte_at(text, position) == _COLON:
        minutes, position = _digits_at(text, position + 1, end)
    return (hours * 60 + minutes) * 60, position


@inline
def _split(text: Array, position: int, end: int, parts: Array) -> tuple[int, int, int, float]:
    """List each number with the mark before it, and pass over unknown words.

    Returns their count, a named month, AM or PM, and the offset from UTC or NaN.
    """
    count = month = half = mark = 0
    offset = np.nan
    clock = False
    while position < end and count < MAX_PARTS:
        start, byte = position, byte_at(text, position)
        if 0 <= byte - _ZERO <= 9:
            clock |= mark == _COLON
            if clock and mark in (_DASH, _PLUS):
                size, position = _offset_at(text, position, end)
                offset = float(size if mark == _PLUS else -size)
                # Only a year can follow, as in Tue Mar 05 13:45:00 +0000 2024.
                end = end if end - position == len(" 2024") else position
                continue
            value, position = _digits_at(text, position, end)
            parts[count, _VALUE], parts[count, _DIGITS] = value, position - start
            parts[count, _MARK] = mark
            clock |= count > 0 and position - start == _DIGITS_OF_CLOCK
            count, mark = count + 1, 0
        elif _A <= byte | 32 <= _Z:
            while position < end and _A <= byte_at(text, position) | 32 <= _Z:
                position += 1
            first, second = byte | 32, byte_at(text, start + 1) | 32
            if position - start == 2 and second == _M and first in (_A, _P):
                half = first
            word = np.int64(word_at(text, start, position - start))
            for zone in range(len(_NAMED_OFFSETS) * (clock and position - start < 5)):
                if word == _NAMED_OFFSETS[zone, 0]:
                    offset = float(_NAMED_OFFSETS[zone, 1])
            for number in range(12 * (position - start >= 3)):
                same = (first == _MONTHS[3 * number]) & (second == _MONTHS[3 * number + 1])
                if same and byte_at(text, start + 2) | 32 == _MONTHS[3 * number + 2]:
                    month = number + 1
        else:
            mark, position = byte, position + 1
    return count, month, half, offset


@inline
def _is_gap(text: Array, position: int) -> bool:
    """Other marks after eight digits make a code, such as an order's number."""
    return (byte_at(text, position) == _T) | (byte_at(text, position) == _SPACE)


@inline
def _clock_at(parts: Array, first: int, count: int, is_current: bool) -> tuple[int, int, int]:
    """The hour, minute and second in the parts from `first` on. The hour is -1 for no clock."""
    left = count - first
    if left <= 0:
        return 0, 0, 0
    value, digits = parts[first, _VALUE], parts[first, _DIGITS]
    mark = parts[first + 1, _MARK] if left > 1 else 0
    has_seconds = left > 2 and parts[first + 2, _MARK] == mark
    has_other_marks = has_seconds and digits <= 2 and mark in (_POINT, _DASH)
    if mark == _COLON or (is_current and has_other_marks):
        return value, parts[first + 1, _VALUE], parts[first + 2, _VALUE] if has_seconds else 0
    # After a dash or the like, six digits are likelier a serial number.
    if is_current and digits == _DIGITS_OF_CLOCK and parts[first, _MARK] in (0, _SPACE):
        return value // 10**4, value // 100 % 100, value % 100
    return value if left == 1 and digits <= 2 else -1, 0, 0


@inline
def _read_time(
    text: Array, start: int, end: int, order: int, is_current: bool, parts: Array
) -> tuple[float, float, int]:
    """Seconds since 1970 on the cell's own clock, its offset, and the order that it shows or needs.

    The first is NaN for no time, and the second for a time that names no zone.
    """
    count, month, half, offset = _split(text, start, min(end, start + _MAX_LENGTH), parts)
    if count == 0 or end - start > _MAX_LENGTH:
        return _NO_TIME
    if order != NO_DIGITS and is_rounded_id(text, start, end):
        return _from_float(text, start, end), 0.0, ANY_ORDER
    a, b, c = parts[0, _VALUE], parts[1, _VALUE], parts[2, _VALUE]
    digits = parts[0, _DIGITS]
    fraction = count == 2 and parts[1, _MARK] == _POINT
    if digits + (1 + parts[1, _DIGITS] if fraction else 0) == end - start and digits <= 19:
        if order == NO_DIGITS:
            return _NO_TIME
        if digits == 5 and _SERIAL_1970 <= a <= _SERIAL_2100:
            part = b / 10.0 ** parts[1, _DIGITS] if fraction else 0.0
            seconds = np.floor((a - _SERIAL_1970 + min(abs(part), 1)) * 86_400 + 0.5)
            return seconds, np.nan, ANY_ORDER
        seconds, offset = _from_digits(a, digits, order)
        return seconds, offset, ANY_ORDER

    shows, clock, mark = ANY_ORDER, 3 - (month > 0), parts[1, _MARK]
    if mark == _COLON and count >= 2 and digits <= 2 and not month and order != NO_DIGITS:
        year, month, day, year_digits, clock = 1970, 1, 1, 4, 0  # A clock alone.
    elif digits == _DIGITS_OF_DATE and count >= 2 and not month and _is_gap(text, start + digits):
        if not is_current:
            return _NO_TIME
        year, month, day, year_digits, clock = a // 10**4, a // 100 % 100, a % 100, 4, 1
    elif count < clock:
        return _NO_TIME
    elif month:
        year, day, year_digits = (a, b, digits) if digits == 4 else (b, a, parts[1, _DIGITS])
        # As in Mon Jan 5 13:45:00 2024.
        if count >= 5 and parts[2, _MARK] == _COLON and year_digits <= 2:
            year, year_digits, clock = parts[4, _VALUE], parts[4, _DIGITS], 1
    elif mark != parts[2, _MARK] or mark not in (_DASH, _SLASH, _POINT):
        return _NO_TIME
    elif digits == 4:
        year, month, day, year_digits = a, b, c, digits
    else:
        year, year_digits = c, parts[2, _DIGITS]
        if year_digits == 2 and mark != _SLASH and count < 5:
            return _NO_TIME  # Versions and codes look so too.
        if a > 12 or (mark == _POINT and b <= 12 and order != MONTH_FIRST):
            shows = DAY_FIRST
        elif a != b:
            shows = MONTH_FIRST if b > 12 else NEEDS_ORDER
        day_first = shows == DAY_FIRST or (shows == NEEDS_ORDER and order == DAY_FIRST)
        day, month = (a, b) if day_first else (b, a)
    if year_digits == 2:
        year += 2000 if year < 69 else 1900

    hour, minute, second = _clock_at(parts, clock, count, is_current)
    if hour < 0:
        return _NO_TIME
    if half:
        hour = hour % 12 + 12 * (half == _P)
    seconds = _seconds(year, month, day, hour, minute, second)
    return _NO_TIME if np.isnan(seconds) else (seconds, offset, shows)


@inline
def _offset_in(zone: Array, unix_time: float) -> float:
    low, high = 0, len(zone)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if zone[middle, 0] <= unix_time else (low, middle)
    return float(zone[low, 1])


@kernel
def read_times(
    text: Array,
    spans: Array,
    column: int,
    order: int,
    is_current: bool,
    zone: Array,
    parts: Array,
    seconds: Array,
    shows: Array,
) -> int:
    """One column's times on the clocks of `zone`, or as they are written if that is empty.

    Returns the first row with an offset other than 0, or -1. `parts` is working space,
    MAX_PARTS by 3. A column of format version 1 knows fewer spellings, and keeps the rest as IDs.
    """
    first_offset = -1
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, column)
        time, offset, shows[row] = _read_time(text, start, end, order, is_current, parts)
        if len(zone) and not np.isnan(offset):
            time += _offset_in(zone, time - offset) - offset
            if offset and first_offset < 0:
                first_offset = row
        seconds[row] = time
    return first_offset
