"""Read dates and times in their common spellings, as the clocks of one zone show them.

A zone is a table of the Unix times at which its offset from UTC changes, each with the new offset.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.lines import find
from manyhot.data.kernels.values import TEXT, is_rounded_id, parse_number
from manyhot.data.kernels.words import NO, byte_at, cell_at, trimmed, word_at
from manyhot.kernels.compiler.jit import inline, kernel

# What the text alone may leave open: 01/02/2024, and whether 2014102100 ends in an hour.
# Under NO_DIGITS, a cell of digits or of a clock alone is no time.
ANY_ORDER, DAY_FIRST, MONTH_FIRST, WITH_HOUR, NO_DIGITS = range(5)
NEEDS_ORDER = 3
# This is added to what a cell shows, if it ends in a zone such as Asia/Tokyo.
NAMES_ZONE = 8
# Whether a column follows the rules COMPACT_TIMES, FURTHER_TIMES, ZONE_NAMES and
# SPREADSHEET_DATES.
Spellings = tuple[bool, bool, bool, bool]
_COMPACT, _FURTHER, _ZONES, _SPREADSHEET = range(4)
MAX_PARTS = 12
_MAX_LENGTH = 64
# As in 20240305T134500.
_DIGITS_OF_DATE, _DIGITS_OF_CLOCK = 8, 6
_MONTHS = np.frombuffer(b"janfebmaraprmayjunjulaugsepoctnovdec", np.uint8).copy()
_ZERO, _POINT, _COLON, _SLASH, _DASH, _PLUS, _COMMA, _A, _M, _P, _Z = b"0.:/-+,ampz"
_T, _SPACE, _E, _W, _ROUND, _END_ROUND, _SQUARE, _END_SQUARE = b"T EW()[]"
_VALUE, _DIGITS, _MARK = range(3)
# The names of zones, by their hours from UTC. CST and IST each stand for several, and are left out.
_ZONE_NAMES = {
    0: "Z UT UTC GMT WET",
    -8: "PST",
    -7: "PDT MST",
    -6: "MDT",
    -5: "EST CDT",
    -4: "EDT",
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
# Those that the rule ZONE_NAMES adds.
_FURTHER_ZONE_NAMES = {
    0: "z",
    -10: "HST",
    -9: "AKST",
    -8: "AKDT",
    -5: "COT PET",
    -4: "CLT",
    -3: "ADT ART BRT CLST",
    -2: "BRST",
    1: "MEZ WAT",
    2: "CAT MESZ SAST",
    3: "EAT TRT",
    5: "PKT",
    7: "ICT WIB",
    8: "MYT PHT WITA",
    9: "WIT",
    9.5: "ACST",
    10.5: "ACDT",
}
_NAMED_OFFSETS = np.array(
    [
        (int.from_bytes(name.encode(), "little"), int(3600 * hours), table is _FURTHER_ZONE_NAMES)
        for table in (_ZONE_NAMES, _FURTHER_ZONE_NAMES)
        for hours, names in table.items()
        for name in names.split()
    ]
)
# In 1989. Digits that would be earlier are likelier a date with a year of two digits.
_EARLIEST_SHORT_UNIX_TIME = 6e8
_NO_TIME = np.nan, np.nan, ANY_ORDER
# Spreadsheets count days. Fewer than five digits are likelier a year or a placeholder.
_SERIAL_1927, _SERIAL_1970, _SERIAL_2100 = 10_000, 25_569, 73_051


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
def _from_digits(value: int, digits: int, order: int, is_further: bool) -> tuple[float, float]:
    """Unix time in seconds or their thousandths, or YYYYMMDD and its longer forms."""
    if is_further and digits >= 12 and digits % 3 == 0:
        before_2001 = value // 10 ** (digits - 9)
        if before_2001 >= _EARLIEST_SHORT_UNIX_TIME:
            return float(before_2001), 0.0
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
def _from_exponent(text: Array, start: int, end: int) -> float:
    """Unix time in seconds or milliseconds, as Java, R and Arrow write a float."""
    kind, amount = parse_number(text, start, end, NO)
    # A spreadsheet writes E+12, and keeps too few digits to tell the month.
    is_rounded = byte_at(text, end - 4) == _E and byte_at(text, end - 3) == _PLUS
    seconds = amount // (1000 if amount >= 1e10 else 1)
    is_time = kind != TEXT and not is_rounded and _EARLIEST_SHORT_UNIX_TIME <= seconds < 1e10
    return seconds if is_time else np.nan


@inline
def _week_date(year: int, week: int, weekday: int) -> float:
    """The first week of a year is the one with 4 January."""
    fourth = _seconds(year, 1, 4, 0, 0, 0) // 86_400
    monday = fourth - (fourth + 3) % 7
    is_valid = 1 <= week <= 53 and 1 <= weekday <= 7
    return 86_400 * (monday + 7 * (week - 1) + weekday - 1) if is_valid else np.nan


@inline
def _is_letter(text: Array, position: int) -> bool:
    return bool(_A <= byte_at(text, position) | 32 <= _Z)


@inline
def _zone_at_end(text: Array, start: int, end: int) -> tuple[int, int, int]:
    """Where a cell's time ends, and where a name such as Asia/Tokyo after it starts and ends.

    The time also ends before a remark, such as JavaScript's (Central European Standard Time).
    """
    if find(text, start, end, _SLASH, _ROUND) == end:
        return end, end, end
    opening = find(text, start + 1, end, _ROUND, _ROUND)
    if byte_at(text, end - 1) == _END_ROUND and end - opening > len("(AEDT)"):
        return trimmed(text, start, opening)[1], end, end
    left = right = end - (byte_at(text, end - 1) == _END_SQUARE)
    while left > start and byte_at(text, left - 1) != _SPACE and byte_at(text, left - 1) != _SQUARE:
        left -= 1
    slash = find(text, left, right, _SLASH, _SLASH)
    has_area = left > start + 1 and _is_letter(text, left) and left + 1 < slash < right - 1
    if has_area and _is_letter(text, slash + 1):
        return trimmed(text, start, left - 1)[1], left, right
    return end, end, end


@inline
def _starts_short_clock(text: Array, start: int, stop: int) -> bool:
    """Whether these digits are those of T1345Z or T13+01:00, which an offset may follow."""
    follows_date = byte_at(text, start - 1) == _T and not _is_letter(text, start - 2)
    # An offset goes on with its minutes where T13-45-00 has another dash.
    has_dashes = byte_at(text, stop) == _DASH and not _ZERO <= byte_at(text, stop + 3) <= _COLON
    return follows_date and not has_dashes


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
def _split(
    text: Array, position: int, end: int, spellings: Spellings, parts: Array
) -> tuple[int, int, int, float]:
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
            follows_date = count == 3 and not clock and not month
            if (
                spellings[_FURTHER]
                and follows_date
                and mark == _PLUS
                and end - start == len("01:00")
            ):
                break  # XML gives a date an offset, but no clock that it could move.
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
            if spellings[_FURTHER] and count > 0 and not clock:
                clock = _starts_short_clock(text, start, position)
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
                    if spellings[_ZONES] or not _NAMED_OFFSETS[zone, 2]:
                        offset = float(_NAMED_OFFSETS[zone, 1])
                    break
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
def _clock_at(parts: Array, first: int, count: int, spellings: Spellings) -> tuple[int, int, int]:
    """The hour, minute and second in the parts from `first` on. The hour is -1 for no clock."""
    left = count - first
    if left <= 0:
        return 0, 0, 0
    value, digits = parts[first, _VALUE], parts[first, _DIGITS]
    mark = parts[first + 1, _MARK] if left > 1 else 0
    has_seconds = left > 2 and parts[first + 2, _MARK] == mark
    has_other_marks = has_seconds and digits <= 2 and mark in (_POINT, _DASH)
    if mark == _COLON or (spellings[_COMPACT] and has_other_marks):
        return value, parts[first + 1, _VALUE], parts[first + 2, _VALUE] if has_seconds else 0
    # After a dash or the like, six digits are likelier a serial number.
    if spellings[_COMPACT] and digits == _DIGITS_OF_CLOCK and parts[first, _MARK] in (0, _SPACE):
        return value // 10**4, value // 100 % 100, value % 100
    if spellings[_FURTHER] and left == 1 and digits == len("1345") and not parts[first, _MARK]:
        return value // 100, value % 100, 0
    return value if left == 1 and digits <= 2 else -1, 0, 0


@inline
def _read_time(
    text: Array, start: int, end: int, order: int, spellings: Spellings, parts: Array
) -> tuple[float, float, int]:
    """Seconds since 1970 on the cell's own clock, its offset, and the order that it shows or needs.

    The first is NaN for no time, and the second for a time that names no zone.
    """
    count, month, half, offset = _split(
        text, start, min(end, start + _MAX_LENGTH), spellings, parts
    )
    if count == 0 or end - start > _MAX_LENGTH:
        return _NO_TIME
    if order != NO_DIGITS and is_rounded_id(text, start, end):
        return _from_float(text, start, end), 0.0, ANY_ORDER
    a, b, c = parts[0, _VALUE], parts[1, _VALUE], parts[2, _VALUE]
    digits = parts[0, _DIGITS]
    has_comma = spellings[_FURTHER] and parts[1, _MARK] == _COMMA
    fraction = count == 2 and (parts[1, _MARK] == _POINT or has_comma)
    if digits + (1 + parts[1, _DIGITS] if fraction else 0) == end - start and digits <= 19:
        if order == NO_DIGITS:
            return _NO_TIME
        earliest = _SERIAL_1927 if spellings[_SPREADSHEET] else _SERIAL_1970
        is_day = digits == 5 and earliest <= a <= _SERIAL_2100
        is_clock = spellings[_SPREADSHEET] and fraction and a == 0 and b != 0
        if is_day or is_clock:
            part = b / 10.0 ** parts[1, _DIGITS] if fraction else 0.0
            days = a - _SERIAL_1970 if is_day else 0
            seconds = np.floor((days + min(abs(part), 1)) * 86_400 + 0.5)
            return seconds, np.nan, ANY_ORDER
        seconds, offset = _from_digits(a, digits, order, spellings[_FURTHER])
        return seconds, offset, ANY_ORDER
    if spellings[_FURTHER] and count == 3:
        has_exponent = digits == 1 and parts[1, _MARK] == _POINT and parts[2, _MARK] in (0, _PLUS)
        if has_exponent and not month and order != NO_DIGITS:
            return _from_exponent(text, start, end), 0.0, ANY_ORDER
        if digits == 4 and byte_at(text, start + len("2024-")) == _W:
            return _week_date(a, b, c), np.nan, ANY_ORDER

    shows, clock, mark = ANY_ORDER, 3 - (month > 0), parts[1, _MARK]
    if mark == _COLON and count >= 2 and digits <= 2 and not month and order != NO_DIGITS:
        year, month, day, year_digits, clock = 1970, 1, 1, 4, 0  # A clock alone.
    elif digits == _DIGITS_OF_DATE and count >= 2 and not month and _is_gap(text, start + digits):
        if not spellings[_COMPACT]:
            return _NO_TIME
        year, month, day, year_digits, clock = a // 10**4, a // 100 % 100, a % 100, 4, 1
    elif count < clock:
        return _NO_TIME
    elif month:
        year, day, year_digits = (a, b, digits) if digits == 4 else (b, a, parts[1, _DIGITS])
        # As in Mon Jan 5 13:45:00 2024.
        if count >= 5 and parts[2, _MARK] == _COLON and year_digits <= 2:
            has_fraction = spellings[_FURTHER] and count > 5 and parts[4, _MARK] == _POINT
            last = 5 if has_fraction else 4
            year, year_digits, clock = parts[last, _VALUE], parts[last, _DIGITS], 1
    elif mark != parts[2, _MARK] or mark not in (_DASH, _SLASH, _POINT):
        return _NO_TIME
    elif digits == 4:
        year, month, day, year_digits = a, b, c, digits
    else:
        year, year_digits = c, parts[2, _DIGITS]
        is_dotted_date = spellings[_SPREADSHEET] and mark == _POINT
        if year_digits == 2 and mark != _SLASH and count < 5 and not is_dotted_date:
            return _NO_TIME  # Versions and codes look so too.
        if a > 12 or (mark == _POINT and b <= 12 and order != MONTH_FIRST):
            shows = DAY_FIRST
        elif a != b:
            shows = MONTH_FIRST if b > 12 else NEEDS_ORDER
        day_first = shows == DAY_FIRST or (shows == NEEDS_ORDER and order == DAY_FIRST)
        day, month = (a, b) if day_first else (b, a)
    if year_digits == 2:
        year += 2000 if year < 69 else 1900

    hour, minute, second = _clock_at(parts, clock, count, spellings)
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
    spellings: Spellings,
    zone: Array,
    parts: Array,
    seconds: Array,
    shows: Array,
) -> int:
    """One column's times on the clocks of `zone`, or as they are written if that is empty.

    Returns the first row with an offset other than 0, or -1. `parts` is working space,
    MAX_PARTS by 3. A time that `shows` NAMES_ZONE is left as it is written.
    """
    first_offset = -1
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, column)
        name_start = name_end = end
        if spellings[_ZONES]:
            end, name_start, name_end = _zone_at_end(text, start, end)
        time, offset, shows[row] = _read_time(text, start, end, order, spellings, parts)
        if name_start < name_end and np.isnan(offset) and not np.isnan(time):
            shows[row] += NAMES_ZONE
        if len(zone) and not np.isnan(offset):
            time += _offset_in(zone, time - offset) - offset
            if offset and first_offset < 0:
                first_offset = row
        seconds[row] = time
    return first_offset


@kernel
def find_zone_names(text: Array, spans: Array) -> None:
    """Narrow the spans of one column's cells to the names of their zones."""
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, 0)
        _, spans[row, 0, 0], spans[row, 0, 1] = _zone_at_end(text, start, end)
