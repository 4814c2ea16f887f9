"""Bring labels and weights of any unit to the scale that the learning rates suit."""

import math
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch


@dataclass(frozen=True)
class Scaled:
    """What to learn from a batch. A model's raw output, plus `bases`, is to fit `labels`."""

    labels: Array
    weights: Array
    bases: Array
    scale: Array | float
    offset: Array | float

    def predictions(self, raw: Array) -> Array:
        predictions: Array = raw * self.scale + self.offset
        return predictions


@dataclass
class Targets:
    """A model learns only how a row differs from the running mean of the labels.

    Running means need no look ahead, and do not depend on batching. They also keep the intercept
    out of the weights of a column that is constant in one day's log and changes the next.

    With two classes, `sums` are the weights of positives and of negatives, the latter as they
    were before any thinning to `negative_rate`. With numbers, they are the first two moments of
    the distance from `origin`, the first label, which keeps labels far from zero precise.
    """

    squared: bool
    rows: int = 0
    positives: int = 0
    weight: float = 0.0
    origin: float = 0.0
    sums: tuple[float, float] = (0.0, 0.0)
    negative_rate: float = 1.0

    def output(self) -> tuple[float, float]:
        """A prediction is `scale * raw + offset`."""
        if not self.squared:
            return 1.0, float(_log_odds(*self.sums, self.weight / self.rows))
        deviation, mean = _moments(self.weight, *self.sums)
        return float(deviation), self.origin + float(mean)

    def scaled(self, batch: Batch, *, fresh: bool) -> Scaled:
        """Only `fresh` rows, which the model has not met before, move the means."""
        scale: Array | float
        offset: Array | float
        if fresh:
            labels, weights, scale, offset = self._take_in(batch)
        else:
            scale, offset = self.output()
            labels = (batch.labels - offset) / (scale or 1) if self.squared else batch.labels
            weights = batch.weights * (self.rows / self.weight)
        bases = np.zeros(len(batch), np.float32)
        if not self.squared:
            bases[:] = offset - math.log(self.negative_rate)
        return Scaled(labels.astype(np.float32), weights.astype(np.float32), bases, scale, offset)

    def _take_in(self, batch: Batch) -> tuple[Array, Array, Array | float, Array]:
        totals = _running(self.weight, batch.weights)
        units = totals[1:] / np.arange(self.rows + 1, self.rows + len(batch) + 1)
        if self.squared:
            self.origin = self.origin if self.rows else float(batch.labels[0])
            distances = batch.labels - self.origin
            terms = batch.weights * distances, batch.weights * distances**2
        else:
            self.positives += int(np.count_nonzero(batch.labels))
            positive = batch.weights * batch.labels
            terms = positive, (batch.weights - positive) / self.negative_rate
        first, second = map(_running, self.sums, terms)
        self.rows, self.weight = self.rows + len(batch), float(totals[-1])
        self.sums = float(first[-1]), float(second[-1])
        weights = batch.weights / units
        if not self.squared:
            return batch.labels, weights, 1.0, _log_odds(first[:-1], second[:-1], units)
        deviations, means = _moments(totals, first, second)
        # A label is scaled by moments that include it, so no outlier can be far out.
        labels = (distances - means[1:]) / np.where(deviations[1:] > 0, deviations[1:], 1)
        return labels, weights, deviations[:-1], self.origin + means[:-1]


def unthinned(batch: Batch, negative_rate: float) -> Array:
    """The rows' weights, with each negative standing also for those that were left out."""
    if negative_rate == 1:
        return batch.weights
    return np.where(batch.labels > 0, batch.weights, batch.weights / negative_rate)


def _running(start: float, terms: Array) -> Array:
    return np.cumsum(np.concatenate([[start], terms]))


def _log_odds(positive: Array | float, negative: Array | float, unit: Array | float) -> Array:
    """As if a row of each class had come first."""
    return np.log(np.divide(positive + unit, negative + unit))


def _moments(
    weight: Array | float, first: Array | float, second: Array | float
) -> tuple[Array, Array]:
    weight = np.where(weight, weight, 1)
    mean = first / weight
    return np.sqrt(np.maximum(second / weight - mean**2, 0)), mean
