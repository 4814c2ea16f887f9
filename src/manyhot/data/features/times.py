"""Columns of timestamps: tell them from others, and settle what their spelling leaves open."""

import re
from collections.abc import Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import wait_for_earlier
from manyhot.data.cells import Cells
from manyhot.data.kernels import times as text_times
from manyhot.data.kernels.times import ANY_ORDER, DAY_FIRST, MONTH_FIRST, NEEDS_ORDER, WITH_HOUR

ORDERS = {None: ANY_ORDER, "dmy": DAY_FIRST, "mdy": MONTH_FIRST, "ymdh": WITH_HOUR}
_SPELLED = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}([ T,].*)?"
    r"|([a-z]+,? )?(\d\d?(st|nd|rd|th|\.)?[- /][a-z]{3,9}|[a-z]{3,9}\.? +\d\d?(st|nd|rd|th)?)"
    r"[-,/. ]+\d\d.*",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"(\d{5}|\d{8,19})(\.\d+)?|\d\d?:\d\d.*")
# Digits could be IDs, and a clock a duration, so the name must speak of time too.
_TIME_NAME = re.compile(
    r"(?i:(^|[^a-z])(date|time|datetime|timestamp|ts|dt|day|hour|epoch|unix|when)([^a-z]|$))"
    r"|(?i:timestamp|_at$)|[a-z](Date|Time|At$)"
)
_PROBED_ROWS = 50


class TimeColumn:
    """Reads one column, block after block.

    Whether the day or the month comes first is a matter of the file. Its own dates settle it,
    and failing that `--dates`, then the order of the rows that the model was trained on.
    """

    def __init__(self, name: str, trained_order: str | None = None) -> None:
        self._name = name
        self._trained_order = trained_order
        self._orders: dict[str, str | None] = {}
        self.order: str | None = None

    def seconds(self, cells: Cells) -> Array:
        """Since 1970, or NaN for a cell that is no time."""
        order = cells.date_order or self._orders.get(cells.source)
        seconds, shows = _read(cells, self._name, order or self._trained_order)
        if not shows.any():
            self.order = order
            return seconds
        settling = np.flatnonzero((shows == DAY_FIRST) | (shows == MONTH_FIRST))
        if order is None:
            shown = "dmy" if len(settling) and shows[settling[0]] == DAY_FIRST else "mdy"
            wait_for_earlier()
            own = shown if len(settling) else self._trained_order
            order = self._orders[cells.source] = self._orders.get(cells.source) or own
            seconds, shows = _read(cells, self._name, order)
        self.order = order
        if order not in ("dmy", "mdy"):
            problem = "where the day or the month could be first; pass --dates dmy or --dates mdy"
            raise cells.fault(int((shows == NEEDS_ORDER).argmax()), self._name, problem)
        if len(against := settling[shows[settling] != ORDERS[order]]):
            problem = f"but the dates were taken as {order}; spell all alike, and see --dates"
            raise cells.fault(int(against[0]), self._name, problem)
        return seconds


def holds_times(name: str, sample: Sequence[Cells]) -> bool:
    first = sample[0]
    # This spares most logs the compiling of the kernel.
    probed = {first.cell(row, name).strip() for row in range(min(len(first), _PROBED_ROWS))} - {""}
    patterns = [_SPELLED, _DIGITS] if _TIME_NAME.search(name) else [_SPELLED]
    if not any(pattern.fullmatch(text) for text in probed for pattern in patterns):
        return False
    return _misses(name, sample, digits_order(name, sample)) <= 0.05


def digits_order(name: str, sample: Sequence[Cells]) -> str | None:
    """`ymdh` if the cells are digits that end in an hour."""
    with_hour, without = (_misses(name, sample, order) for order in ("ymdh", None))
    ten_digits = any(len(sample[0].cell(row, name).strip()) == 10 for row in range(len(sample[0])))
    first, second = (_read(sample[0], name, order)[0] for order in ("ymdh", None))
    also_unix = ten_digits and not with_hour and not np.array_equal(first, second, equal_nan=True)
    return "ymdh" if with_hour < without or also_unix else None


def _misses(name: str, sample: Sequence[Cells], order: str | None) -> float:
    """The share of the filled cells that are no time, leaving out a word for a missing one."""
    ids = np.concatenate([cells.numbers(name)[2] for cells in sample])
    missed = np.isnan(np.concatenate([_read(cells, name, order)[0] for cells in sample]))
    fillers = len(np.unique(ids[missed]))
    return 1.0 if missed.all() else 0.0 if fillers <= 2 else float(missed.mean())


def _read(cells: Cells, name: str, order: str | None) -> tuple[Array, Array]:
    seconds, shows = np.empty(len(cells)), np.empty(len(cells), np.int8)
    parts = np.zeros((text_times.MAX_PARTS, 3), np.int64)
    place = cells.columns[name]
    text_times.read_times(cells.text, cells.spans, place, ORDERS[order], parts, seconds, shows)
    return seconds, shows
