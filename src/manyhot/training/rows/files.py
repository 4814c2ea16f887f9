"""Put a log's files in order of time, so that it can be learned as it is read."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import ClockReader
from manyhot.data.log import Log

_FIRST_ROWS = 1_000


def sort_files_by_time(log: Log, schema: Schema) -> None:
    """Put the files with the earliest rows first.

    Names such as 01-12-2023 and 01-01-2024 sort otherwise. Files whose first times overlap, as
    the parts of one day do, keep their order.
    """
    places = range(len(log.sources))
    # A checkpoint from before clocks were saved has counted its rows in this order.
    times = [x for x in schema.columns if x.role == "time" and Rule.TIME_ORDER in x.rules]
    columns = [schema.clock] if schema.clock else times
    if len(places) < 2 or not columns or log.is_stream:
        return
    ranges = np.stack([_first_ranges(log, place, schema, columns) for place in places], 1)
    periods = max(map(_periods, ranges), key=np.max)
    log.keep_only(sorted(places, key=lambda place: periods[place]))


def _first_ranges(log: Log, place: int, schema: Schema, columns: list[Column]) -> Array:
    """Each column's earliest and latest time in a file's first rows. No time could be any."""
    file = log.repeatable()
    file.keep_only([place])
    selection = schema.selection(labelled=True, others=[column.name for column in columns])
    ranges = np.full((len(columns), 2), -np.inf)
    if (cells := next(file.blocks(selection), None)) is None:
        return ranges
    for own, column in zip(ranges, columns, strict=True):
        times = ClockReader(column).times(cells)[:_FIRST_ROWS]
        known = times[~np.isnan(times)]
        own[:] = (known.min(), known.max()) if len(known) else (-np.inf, np.inf)
    return ranges


def _periods(ranges: Array) -> Array:
    """For each range, how many gaps between the ranges lie before it."""
    order = ranges[:, 0].argsort(kind="stable")
    starts, ends = ranges[order].T
    follows_gap = starts[1:] > np.maximum.accumulate(ends)[:-1]
    periods = np.zeros(len(ranges), np.int64)
    periods[order[1:]] = follows_gap.cumsum()
    return periods
