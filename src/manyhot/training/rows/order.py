"""Judge whether the order of a log's rows would mislead a model that learns them in turn.

Such a model follows its latest labels. That does no harm if the labels keep level along the log,
or if they move as they do in time. Any other movement is the layout's, and would be learned.
"""

import math

import numpy as np

from manyhot.arrays import Array, weighted_sum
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
