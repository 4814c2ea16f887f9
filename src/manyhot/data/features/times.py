"""Columns of timestamps: tell them from others, and settle what their spelling leaves open."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import wait_for_earlier
from manyhot.data.cells import Cells
from manyhot.data.features.rules import ALL_RULES, Rule
from manyhot.data.features.schema import Column
from manyhot.data.features.zones import (
    AS_WRITTEN,
    offset_name,
    offsets_at,
    offsets_of_clocks,
    zone_table,
)
from manyhot.data.kernels import times as text_times
from manyhot.data.kernels.times import (
    ANY_ORDER,
    DAY_FIRST,
    MONTH_FIRST,
    NAMES_ZONE,
    NEEDS_ORDER,
    NO_DIGITS,
    WITH_HOUR,
)
from manyhot.data.kernels.values import DECIMAL, INTEGER
from manyhot.errors import InputError

_ORDERS = {None: ANY_ORDER, "dmy": DAY_FIRST, "mdy": MONTH_FIRST, "ymdh": WITH_HOUR}
_SPELLED = re.compile(
    r"\[?\d{1,4}([-/.])\d\d?\1\d{1,4}([ T,+].*|[-_]\d\d[-.:]\d\d[-.:]\d\d.*)?"
    r"|\d{8}([ T]\d\d:\d\d| \d{6}|T\d{4}).*"
    r"|\d{4}-W\d\d-\d"
    r"|\d\d[a-z]{3}\d{4}(:.*)?"
    r"|\[?([a-z]+,? )?(\d\d?(st|nd|rd|th|\.)?[- /][a-z]{3,9}|[a-z]{3,9}\.? +\d\d?(st|nd|rd|th)?)"
    r"[-,/. ]+\d\d.*",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"(\d{5}|\d{8,19})([.,]\d+)?|\d\.\d+[eE]\+?\d\d?|\d\d?:\d\d.*")
# Digits could be IDs, and a clock a duration, so the name must speak of time too.
_TIME_NAME = re.compile(
    r"(?i:(^|[^a-z])(date|time|datetime|timestamp|ts|dt|day|hour|epoch|unix|when)([^a-z]|$))"
    r"|(?i:timestamp|_at$)|[a-z](Date|Time|At$)"
)
_FURTHER_TIME_NAME = re.compile(
    r"tstamp|ed_on$"
    r"|(^|[^a-z])((c|m|log|event|click|unix)time|(created|updated|modified)(at|_utc)?$)",
    re.IGNORECASE,
)
_ID_NAME = re.compile(r"(?i:id$|(^|[^a-z])(id|key|user|item)s?$)")
# Under any other name, Unix time in s, ms or µs is known by its order. Counters start near 1e9.
_UNIX_TIME = re.compile(r"1[3-9]\d{8}(\d{3}){0,2}(\.\d+)?")
_LEAST_UNIX_TIMES = 10
# With eight decimals, a count of days is off by under a millisecond.
_LONG_SERIAL, _ERROR_OF_SERIAL = re.compile(r"\d{5}[.,](\d{8,})"), 1e-3
# Thirds and twelfths, as of a yearly sum, are whole seconds too, but are few.
_MOST_SIMPLE_FRACTIONS = 12
# Rows are in order of time if their times' ranks correlate this well with the sorted ones.
_LEAST_CORRELATION = 0.9
# Of the different cells, so many are looked at before the kernel is.
_PROBED_ROWS = 50
# A column of times may hold a word or two for a missing one, and a few cells of any other kind.
_MOST_FILLERS, _MOST_MISSES = 2, 0.05
_SPELLINGS = Rule.COMPACT_TIMES, Rule.FURTHER_TIMES, Rule.ZONE_NAMES, Rule.SPREADSHEET_DATES
# Where a column is not yet known to hold times, 12345 and 0.5 are likelier plain numbers.
_WHILE_UNKNOWN = ALL_RULES & ~Rule.SPREADSHEET_DATES
_DAY = 86_400


class TimeColumn:
    """Reads one column, block after block.

    Whether the day or the month comes first is a matter of the file. Its own dates settle it,
    and failing that `--dates`, then the order of the rows that the model was trained on.
    """

    def __init__(self, column: Column) -> None:
        self._column = column
        self._name = column.name
        self._rules = column.rules if column.role == "time" else column.rules & _WHILE_UNKNOWN
        self._trained_order = column.date_order
        self._orders: dict[str, str | None] = {}
        self.order: str | None = None

    def seconds(self, cells: Cells) -> Array:
        """Since 1970 on the clock of the column's zone, or NaN for a cell that is no time."""
        order = cells.date_order or self._orders.get(cells.source)
        seconds, shows = self._read(cells, order or self._trained_order)
        if not shows.any():
            self.order = order
            return seconds
        settling = np.flatnonzero((shows == DAY_FIRST) | (shows == MONTH_FIRST))
        if order is None:
            shown = "dmy" if len(settling) and shows[settling[0]] == DAY_FIRST else "mdy"
            wait_for_earlier()
            own = shown if len(settling) else self._trained_order
            order = self._orders[cells.source] = self._orders.get(cells.source) or own
            seconds, shows = self._read(cells, order)
        self.order = order
        if order not in ("dmy", "mdy"):
            problem = "where the day or the month could be first; pass --dates dmy or --dates mdy"
            raise cells.fault(int((shows == NEEDS_ORDER).argmax()), self._name, problem)
        if len(against := settling[shows[settling] != _ORDERS[order]]):
            problem = f"but the dates were taken as {order}; spell all alike, and see --dates"
            raise cells.fault(int(against[0]), self._name, problem)
        return seconds

    def _read(self, cells: Cells, order: str | None) -> tuple[Array, Array]:
        column = self._column
        code = _ORDERS[order] if order else order_code(column)
        zone = zone_table(column.zone)
        seconds, shows, with_offset = _read(cells, self._name, code, zone, self._rules)
        if column.zone is None and with_offset >= 0:
            problem = (
                "but the times that the model began with name no zone; leave the offset out, "
                "or name theirs in training with --zone"
            )
            raise cells.fault(with_offset, self._name, problem)
        return seconds, shows


class ClockReader:
    """Reads a clock, block after block. It holds times, or numbers that rise with time."""

    def __init__(self, column: Column) -> None:
        self._name = column.name
        self._seconds = TimeColumn(column) if column.holds_times else None

    def times(self, cells: Cells) -> Array:
        """Seconds or plain numbers, and NaN for a cell that is neither."""
        if self._seconds:
            return self._seconds.seconds(cells)
        kinds, amounts, _ = cells.numbers(self._name, may_be_code=False)
        return np.where((kinds == INTEGER) | (kinds == DECIMAL), amounts, np.nan)


def order_code(column: Column) -> int:
    """How the kernel is to read what a cell of this column leaves open."""
    is_named = is_named_for_time if Rule.FURTHER_TIME_NAMES in column.rules else _TIME_NAME.search
    if column.role == "open" and not is_named(column.name):
        return NO_DIGITS
    return _ORDERS[column.date_order]


def is_named_for_time(name: str) -> bool:
    return bool(_TIME_NAME.search(name) or _FURTHER_TIME_NAME.search(name))


def holds_times(name: str, sample: Cells) -> bool:
    # This spares most logs the compiling of the kernel.
    firsts = np.sort(np.unique(sample.ids(name), return_index=True)[1])
    probed = [text.strip() for text in sample.texts(firsts[:_PROBED_ROWS], name)]
    patterns = [_SPELLED, _DIGITS] if is_named_for_time(name) else [_SPELLED]
    has_pattern = any(pattern.fullmatch(text) for text in probed for pattern in patterns)
    if not has_pattern and not _are_days_to_the_second(probed):
        return _are_unix_times_in_order(name, sample, probed)
    return _misses(name, sample, digits_order(name, sample)) <= _MOST_MISSES


def is_rising(seconds: Array) -> bool:
    """Whether times rise through the rows, give or take some that came late."""
    ordered = np.sort(seconds)
    ranks = ordered.searchsorted(seconds, "left") + ordered.searchsorted(seconds, "right")
    return bool(np.corrcoef(ranks, np.sort(ranks))[0, 1] > _LEAST_CORRELATION)


def _are_days_to_the_second(probed: list[str]) -> bool:
    """Whether these are a spreadsheet's times, whose long fractions of a day are whole seconds."""
    shares = {float(f"0.{found[1]}") for found in map(_LONG_SERIAL.fullmatch, probed) if found}
    seconds = _DAY * np.array([*shares])
    are_whole = np.abs(seconds - seconds.round()) < _ERROR_OF_SERIAL
    return len(shares) > _MOST_SIMPLE_FRACTIONS and bool(are_whole.all())


def _are_unix_times_in_order(name: str, sample: Cells, probed: list[str]) -> bool:
    """As whole numbers, their ranges would take up every change of the rate, and never recur."""
    if len(probed) < _LEAST_UNIX_TIMES or not all(map(_UNIX_TIME.fullmatch, probed)):
        return False
    amounts = sample.numbers(name)[1]
    return not _ID_NAME.search(name) and (is_rising(amounts) or is_rising(amounts[::-1]))


def digits_order(name: str, sample: Cells) -> str | None:
    """`ymdh` if the cells are digits that end in an hour."""
    with_hour, without = (_misses(name, sample, order) for order in ("ymdh", None))
    ten_digits = any(len(sample.cell(row, name).strip()) == 10 for row in range(len(sample)))
    first, second = (_as_written(sample, name, order) for order in ("ymdh", None))
    also_unix = ten_digits and not with_hour and not np.array_equal(first, second, equal_nan=True)
    return "ymdh" if with_hour < without or also_unix else None


def written_zone(name: str, sample: Cells, order: str | None) -> str | None:
    """The zone of the column's type, or else the zone or offset that most of its cells name."""
    if name in sample.zones:
        return sample.zones[name]
    shows = _kernel_times(sample, name, _ORDERS[order], zone_table(AS_WRITTEN), _WHILE_UNKNOWN)[1]
    if len(named := np.flatnonzero(shows >= NAMES_ZONE)) > len(sample) / 2:
        return max(_by_zone(sample, name, named), key=lambda found: len(found[1]))[0]
    in_utc, further_east = (
        _read(sample, name, _ORDERS[order], zone_table(zone))[0] for zone in ("UTC", "+01:00")
    )
    offsets = (_as_written(sample, name, order) - in_utc)[further_east > in_utc]
    if not len(offsets):
        return None
    found, counts = np.unique(offsets, return_counts=True)
    return offset_name(found[counts.argmax()]) if np.abs(found).max() < _DAY else None


def _misses(name: str, sample: Cells, order: str | None) -> float:
    """The share of the cells that are no time, leaving out a word or two for a missing one."""
    missed = np.isnan(_as_written(sample, name, order))
    if missed.all():
        return 1.0
    fillers = len(np.unique(sample.ids(name)[missed]))
    return 0.0 if fillers <= _MOST_FILLERS else float(missed.mean())


def _as_written(cells: Cells, name: str, order: str | None) -> Array:
    return _read(cells, name, _ORDERS[order], zone_table(AS_WRITTEN))[0]


def _read(
    cells: Cells, name: str, order: int, zone: Array, rules: Rule = _WHILE_UNKNOWN
) -> tuple[Array, Array, int]:
    """Times on the clocks of `zone`, the order that each shows, and a row with an offset or -1."""
    seconds, shows, with_offset = _kernel_times(cells, name, order, zone, rules)
    named = np.flatnonzero(shows >= NAMES_ZONE)
    shows[named] -= NAMES_ZONE
    if not len(named) or not len(zone):
        return seconds, shows, with_offset
    for own_zone, rows in _by_zone(cells, name, named):
        offsets = offsets_of_clocks(zone_table(own_zone), seconds[rows])
        unix_times = seconds[rows] - offsets
        seconds[rows] = unix_times + offsets_at(zone, unix_times)
        if with_offset < 0 and offsets.any():
            with_offset = int(rows[offsets.nonzero()[0][0]])
    return seconds, shows, with_offset


def _by_zone(cells: Cells, name: str, rows: Array) -> Iterator[tuple[str, Array]]:
    """Each zone that these rows name, with its rows."""
    spans = cells.spans[rows, cells.columns[name]].reshape(-1, 1, 2)
    text_times.find_zone_names(cells.text, spans)
    zones = replace(cells, spans=spans, columns={name: 0})
    ids = zones.ids(name)
    by_id = ids.argsort(kind="stable")
    for places in np.split(by_id, np.diff(ids[by_id]).nonzero()[0] + 1):
        zone = zones.cell(places[0], name)
        try:
            zone_table(zone)
        except InputError:
            problem = "whose time zone this machine does not know"
            raise cells.fault(rows[places[0]], name, problem) from None
        yield zone, rows[places]


def _kernel_times(
    cells: Cells, name: str, order: int, zone: Array, rules: Rule
) -> tuple[Array, Array, int]:
    seconds, shows = np.empty(len(cells)), np.empty(len(cells), np.int8)
    parts = np.zeros((text_times.MAX_PARTS, 3), np.int64)
    place = cells.columns[name]
    spellings: Any = tuple(rule in rules for rule in _SPELLINGS)
    row = text_times.read_times(
        cells.text, cells.spans, place, order, spellings, zone, parts, seconds, shows
    )
    return seconds, shows, row
