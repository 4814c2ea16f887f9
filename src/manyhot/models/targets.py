"""Bring labels and weights of any unit to the scale that the learning rates suit."""

import math
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.models.base_rate import running_log_odds


@dataclass(frozen=True)
class Scaled:
    """What to learn from a batch. A model's raw output, plus `bases`, is to fit `labels`."""

    labels: Array
    weights: Array
    bases: Array
    scale: Array | float
    offset: Array | float

    def slice(self, start: int, stop: int) -> "Scaled":
        return Scaled(*(x[start:stop] if np.ndim(x) else x for x in vars(self).values()))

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
            unit = self.weight / self.rows if self.rows else 1.0
            return 1.0, math.log((self.sums[0] + unit) / (self.sums[1] + unit))
        deviation, mean = _moments(self.weight, *self.sums)
        return float(deviation), self.origin + float(mean)

    def scaled(self, batch: Batch, *, fresh: bool) -> Scaled:
        """Only `fresh` rows, which the model has not met before, move the means."""
        if fresh:
            return self._take_numbers(batch) if self.squared else self._take_classes(batch)
        scale, offset = self.output()
        labels = (batch.labels - offset) / (scale or 1) if self.squared else batch.labels
        return self._scaled(labels, batch.weights * (self.rows / self.weight), scale, offset)

    def _take_classes(self, batch: Batch) -> Scaled:
        labels = batch.labels.astype(np.float32, copy=False)
        weights, log_odds = np.empty(len(batch), np.float32), np.empty(len(batch))
        before = self.rows, (self.weight, *self.sums), float(self.negative_rate)
        sums = running_log_odds(labels, batch.weights, *before, weights, log_odds)
        self.weight, self.sums = sums[0], sums[1:]
        self.rows += len(batch)
        self.positives += int(np.count_nonzero(labels))
        return self._scaled(labels, weights, 1.0, log_odds)

    def _take_numbers(self, batch: Batch) -> Scaled:
        self.origin = self.origin if self.rows else float(batch.labels[0])
        distances, totals = batch.labels - self.origin, _running(self.weight, batch.weights)
        first = _running(self.sums[0], batch.weights * distances)
        second = _running(self.sums[1], batch.weights * distances**2)
        weights = batch.weights / totals[1:] * np.arange(self.rows + 1, self.rows + len(batch) + 1)
        self.rows, self.weight = self.rows + len(batch), float(totals[-1])
        self.sums = float(first[-1]), float(second[-1])
        deviations, means = _moments(totals, first, second)
        # A label is scaled by moments that include it, so no outlier can be far out.
        labels = (distances - means[1:]) / np.where(deviations[1:] > 0, deviations[1:], 1)
        return self._scaled(labels, weights, deviations[:-1], self.origin + means[:-1])

    def _scaled(
        self, labels: Array, weights: Array, scale: Array | float, offset: Array | float
    ) -> Scaled:
        bases = np.zeros(len(labels), np.float32)
        if not self.squared:
            bases[:] = offset
            bases -= math.log(self.negative_rate)
        labels, weights = (x.astype(np.float32, copy=False) for x in (labels, weights))
        return Scaled(labels, weights, bases, scale, offset)


def unthinned(batch: Batch, negative_rate: float) -> Array:
    """The rows' weights, with each negative standing also for those that were left out."""
    if negative_rate == 1:
        return batch.weights
    return np.where(batch.labels > 0, batch.weights, batch.weights / negative_rate)


def _running(start: float, terms: Array) -> Array:
    sums = np.concatenate([[start], terms])
    return np.cumsum(sums, out=sums)


def _moments(
    weight: Array | float, first: Array | float, second: Array | float
) -> tuple[Array, Array]:
    weight = np.where(weight, weight, 1)
    mean = first / weight
    return np.sqrt(np.maximum(second / weight - mean**2, 0)), mean
