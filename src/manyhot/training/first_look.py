"""What the first rows of a log say about how to learn it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn, is_rising
from manyhot.data.log import Log
from manyhot.data.rows import RowStream
from manyhot.models.losses import loss_of

_ROWS = 20_000
_MAX_FEATURES = 1 << 22
# Weights count rows if they are whole multiples of the least, this varied and this uneven.
_LEAST_DISTINCT_COUNTS = 5
_LEAST_TOP_COUNT = 10
_ROUNDING = 1e-6
_FEW_ROWS = 1_000
_MAX_ROWS_OF_ONE_TIME = 1_000_000
# Times in no order step forward as often as back. In groups of three, this share goes one way.
_LEAST_STEPS_ONE_WAY = 0.7
_LEAST_STEPS = 200
# Sessions that are logged whole also step back, but only by minutes.
_LEAST_SECONDS_OF_GROUPS = 86_400


@dataclass(frozen=True)
class TimeOrder:
    """How a log is in order of time.

    Attributes:
        column: that shows it. There is none if the log starts with a long run of its earliest time.
        is_within_groups: whether time starts anew for each value of a key, such as the user.
    """

    column: Column | None = None
    is_newest_first: bool = False
    is_within_groups: bool = False

    @property
    def ends_with_latest(self) -> bool:
        return not (self.is_newest_first or self.is_within_groups)

    @property
    def hold_out(self) -> str:
        """How to hold out the latest rows."""
        return "time" if self.column is None else f"time:{self.column.name}"


def unit_of_counts(log: Log, schema: Schema) -> float | None:
    """The weight of one row, if the log's weights say how many equal rows each stands for."""
    if not log.has_weights(schema):
        return None
    if schema.trials is not None and schema.weight is None:
        return 1.0
    ahead = log.repeatable()
    ahead.threads = 1  # No thread may go on reading a stream.
    labels = loss_of(schema).label_reader(schema)
    rows = RowStream(batch for _, batch in ahead.read(schema, labels))
    sample = rows.sample(_ROWS, _MAX_FEATURES)
    weights = np.unique(sample.weights[sample.weights > 0]) if sample else np.empty(0)
    if len(weights) < _LEAST_DISTINCT_COUNTS:
        return None
    counts = weights / weights[0]
    are_whole = np.allclose(counts, counts.round(), rtol=0, atol=_ROUNDING)
    return float(weights[0]) if are_whole and counts[-1] >= _LEAST_TOP_COUNT else None


def likely_rows(log: Log, schema: Schema) -> float | None:
    """About how many rows a log has, by the size of its first. A stream gives None."""
    if log.is_stream:
        return None
    rows, share = 0, None
    for cells in log.blocks(schema.selection(labelled=True)):
        share = log.share_read(cells)
        if (rows := rows + len(cells)) >= _ROWS:
            return rows / share if share else None
    return rows


def find_time_order(log: Log, schema: Schema) -> TimeOrder | None:
    """None if no column of times is in order."""
    columns = _time_columns(schema)
    firsts = _first_times(log, schema, columns, _ROWS)
    times = {column: _known(seconds) for column, seconds in zip(columns, firsts, strict=True)}
    varied = {column: x for column, x in times.items() if len(x) and np.ptp(x)}
    for column, seconds in varied.items():
        if order := _order_of(column, seconds):
            return order
    for column, seconds in times.items():
        # A long log's first rows may all be of one day.
        if column not in varied and len(seconds) >= _ROWS:
            is_falling = _next_time(log, schema, column, seconds[0]) < seconds[0]
            return TimeOrder(column, is_newest_first=True) if is_falling else TimeOrder()
    for column, seconds in varied.items():
        if _may_reorder(column) and _starts_anew(seconds):
            return TimeOrder(column, is_within_groups=True)
    return None


def sort_files_by_time(log: Log, schema: Schema) -> None:
    """Put the files with the earliest rows first.

    Names such as 01-12-2023 and 01-01-2024 sort otherwise. Files whose first times overlap, as
    the parts of one day do, keep their order.
    """
    places = list(range(len(log.sources)))
    columns = list(filter(_may_reorder, _time_columns(schema)))
    if len(places) < 2 or not columns or log.is_stream:
        return
    ranges = np.empty((len(columns), len(places), 2))
    for place in places:
        file = log.repeatable()
        file.keep_only([place])
        ranges[:, place] = [_range_of(x) for x in _first_times(file, schema, columns, _FEW_ROWS)]
    periods = max(map(_periods, ranges), key=np.max)
    log.keep_only(sorted(places, key=lambda place: periods[place]))


def _range_of(seconds: Array) -> tuple[float, float]:
    """Rows that tell no time could be of any."""
    if not len(seconds):
        return -np.inf, -np.inf
    known = _known(seconds)
    return (known.min(), known.max()) if len(known) else (-np.inf, np.inf)


def _periods(ranges: Array) -> Array:
    """For each range, how many gaps between the ranges lie before it."""
    order = ranges[:, 0].argsort(kind="stable")
    starts, ends = ranges[order].T
    follows_gap = starts[1:] > np.maximum.accumulate(ends)[:-1]
    periods = np.zeros(len(ranges), np.int64)
    periods[order[1:]] = follows_gap.cumsum()
    return periods


def _order_of(column: Column, seconds: Array) -> TimeOrder | None:
    if is_rising(seconds):
        return TimeOrder(column)
    return TimeOrder(column, is_newest_first=True) if is_rising(seconds[::-1]) else None


def _starts_anew(seconds: Array) -> bool:
    """Whether times that are in no order overall run through the same days again and again."""
    steps = np.diff(seconds)
    steps = steps[steps != 0]
    if len(steps) < _LEAST_STEPS:
        return False
    one_way = max(np.mean(steps > 0), np.mean(steps < 0))
    early, late = np.percentile(seconds, [25, 75])
    return bool(one_way >= _LEAST_STEPS_ONE_WAY and late - early > _LEAST_SECONDS_OF_GROUPS)


def _time_columns(schema: Schema) -> list[Column]:
    return [column for column in schema.columns if column.role == "time"]


def _may_reorder(column: Column) -> bool:
    """A checkpoint of format version 1 has counted its rows in the order that they were given."""
    return Rule.TIME_ORDER in column.rules


def _known(seconds: Array) -> Array:
    known: Array = seconds[~np.isnan(seconds)]
    return known


def _times(log: Log, schema: Schema, columns: list[Column], rows: int) -> Iterator[Array]:
    """The seconds of each column, block by block, in this many rows."""
    readers = [TimeColumn(column) for column in columns]
    names = [column.name for column in columns]
    for cells in log.repeatable().blocks(schema.selection(labelled=True, others=names)):
        # The whole block, since a later date may settle the order of day and month.
        yield np.stack([reader.seconds(cells)[:rows] for reader in readers])
        rows -= len(cells)
        if rows <= 0:
            return


def _first_times(log: Log, schema: Schema, columns: list[Column], rows: int) -> list[Array]:
    if not columns:
        return []
    return [*np.hstack([np.empty((len(columns), 0)), *_times(log, schema, columns, rows)])]


def _next_time(log: Log, schema: Schema, column: Column, first: float) -> float:
    """The time that takes the place of `first`, or that itself if none does."""
    for (seconds,) in _times(log, schema, [column], _MAX_ROWS_OF_ONE_TIME):
        last = _known(seconds[-_FEW_ROWS:])
        # A row that came late does not move the median.
        if len(last) and (usual := float(np.median(last))) != first:
            return usual
    return first
