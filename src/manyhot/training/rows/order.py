"""Judge whether the order of a log's rows would mislead a model that learns them in turn.

Such a model follows its latest labels. That does no harm if the labels keep level along the log,
or if they move as they do in time. Any other movement is the layout's, and would be learned.
"""

import math

import numpy as np

from manyhot.arrays import Array, weighted_sum
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import ClockReader
from manyhot.data.log import Log
from manyhot.models.losses.loss import Loss
from manyhot.training.rows.sample import Sample

# An intercept remembers a twelfth of the rows, and cannot follow much shorter stretches than these.
_MAX_STRETCHES = 64
_LEAST_ROWS_PER_STRETCH = 5
_SIGNIFICANT = 5  # standard deviations
# The shares of a constant's loss that the layout may explain: without harm, and without ruin.
_HARMLESS = 0.01
_SORTED_CLASSES = 0.3
# Numbers may drift far, so they count as sorted only if this share of their steps goes one way.
_SORTED_NUMBERS = 0.95
# A file's place in time is judged by so many rows.
_FIRST_ROWS = 1_000


def misleads(sample: Sample, loss: Loss) -> bool:
    return _explained_by_layout(sample, loss) > _HARMLESS


def is_sorted_by_label(sample: Sample, loss: Loss) -> bool:
    if loss.has_classes:
        return _explained_by_layout(sample, loss) > _SORTED_CLASSES
    steps = np.diff(label_columns(loss, sample.rows.labels), axis=0)
    rises, falls = np.count_nonzero(steps > 0, 0), np.count_nonzero(steps < 0, 0)
    goes_one_way = np.maximum(rises, falls) > _SORTED_NUMBERS * (rises + falls)
    return bool(goes_one_way.any()) and misleads(sample, loss)


def label_columns(loss: Loss, labels: Array) -> Array:
    """What a perfect model would predict, with a column for each output. NaN is unknown."""
    if loss.has_coupled_outputs:
        return np.equal.outer(labels, np.arange(loss.output_count)).astype(np.float32)
    return labels.reshape(len(labels), loss.output_count)


def _explained_by_layout(sample: Sample, loss: Loss) -> float:
    """The share of a constant's loss that a row's place explains, and its time does not."""
    in_time = None
    if sample.rows.times is not None:
        in_time = sample.shares_before(sample.times, np.random.default_rng(0))
    explained = at_stake = 0.0
    for column in label_columns(loss, sample.rows.labels).T:
        known = np.flatnonzero(~np.isnan(column))
        values = column[known].astype(np.float64)
        if not len(values) or values.min() == values.max():
            continue
        if not loss.has_classes:
            values = np.sort(values).searchsorted(values) / len(values)  # so no outlier counts
        shares = sample.counts[known] / sample.counts[known].sum()
        mean = float(weighted_sum(shares, values))
        own_times = None if in_time is None else in_time[known]
        # A share of the variance gains half as much in log likelihood.
        explained += _variance_share(values - mean, shares, sample.places[known], own_times) / 2
        at_stake += _entropy(mean) if loss.has_classes else 1 / 2
    return explained / at_stake if explained else 0.0


def _variance_share(errors: Array, shares: Array, places: Array, in_time: Array | None) -> float:
    """How far the errors' course along the log is from level, or from their course in time."""
    parts = np.square(shares * errors)
    # Of a rare label, only the rows that have it tell anything.
    telling_rows = parts.sum() ** 2 / np.square(parts).sum()
    stretches = min(int(telling_rows / _LEAST_ROWS_PER_STRETCH), _MAX_STRETCHES)
    if stretches < 2:
        return 0.0

    def course(order: Array) -> Array:
        numbers = np.minimum(order * stretches, stretches - 1).astype(np.int64)
        return np.bincount(numbers, shares * errors, stretches) * stretches

    along = course(places)
    by_chance = parts.sum() * stretches * (1 + _SIGNIFICANT * math.sqrt(2 / stretches))
    distance = np.square(along).mean()
    if in_time is not None:
        distance = min(distance, np.square(along - course(in_time)).mean())
    return (
        float(distance / weighted_sum(shares, np.square(errors))) if distance > by_chance else 0.0
    )


def _entropy(rate: float) -> float:
    return -sum(chance * math.log(chance) for chance in (rate, 1 - rate) if chance > 0)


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
