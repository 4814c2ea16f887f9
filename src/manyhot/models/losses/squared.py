"""Squared loss, for any number."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.labels import LabelReader, NumberReader
from manyhot.data.features.schema import Classes
from manyhot.models.losses.baseline import Baseline, Targets
from manyhot.models.losses.loss import Loss


class Squared(Loss):
    """The square of the error. Outputs are the predictions, and derivatives those of its half."""

    name = "squared"
    title = "Mean squared error"
    heading = "prediction"
    has_classes = False
    metric_titles: ClassVar = {"rmse": "RMSE", "mae": "Mean absolute error"}
    headline_metrics = ("rmse", "mae")
    terms = ("loss", "distance")

    def value(self, outputs: Array, labels: Array) -> Array:
        squares: Array = np.square(outputs - labels, dtype=np.float64)
        return squares

    def derivatives(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        return outputs - labels, np.ones(len(labels))

    def link(self, outputs: Array) -> Array:
        return outputs

    def label_reader(self, classes: Classes | None) -> LabelReader:
        return NumberReader()

    def baseline(self) -> Baseline:
        return _Moments()

    def row_terms(self, outputs: Array, labels: Array) -> tuple[Array, ...]:
        return self.value(outputs, labels), np.abs(outputs - labels)

    def metrics(self, means: Mapping[str, Array]) -> dict[str, Array]:
        return {"rmse": np.sqrt(means["loss"]), "mae": means["distance"]}


class _Moments(Baseline):
    """`sums` are the first two moments of the distance from `origin`, the first label.

    That keeps labels far from zero precise.
    """

    def scale_and_offset(self) -> tuple[float, float]:
        deviation, mean = _deviation_and_mean(self.weight, *self.sums)
        return float(deviation), self.origin + float(mean)

    def take_in(self, batch: Batch) -> Targets:
        if not self.rows:
            self.origin = float(batch.labels[0])
        distances = batch.labels - self.origin
        totals = _running(self.weight, batch.weights)
        first = _running(self.sums[0], batch.weights * distances)
        second = _running(self.sums[1], batch.weights * distances**2)
        weights = batch.weights / totals[1:] * np.arange(self.rows + 1, self.rows + len(batch) + 1)
        self.rows += len(batch)
        self.weight = float(totals[-1])
        self.sums = float(first[-1]), float(second[-1])
        deviations, means = _deviation_and_mean(totals, first, second)
        # A label is scaled by moments that include it, so no outlier can be far out.
        labels = (distances - means[1:]) / np.where(deviations[1:] > 0, deviations[1:], 1)
        return _targets(labels, weights, deviations[:-1], self.origin + means[:-1])

    def revisit(self, batch: Batch) -> Targets:
        scale, offset = self.scale_and_offset()
        labels = (batch.labels - offset) / (scale or 1)
        return _targets(labels, self.relative_weights(batch), scale, offset)


def _targets(labels: Array, weights: Array, scale: Array | float, offset: Array | float) -> Targets:
    bases = np.zeros(len(labels), np.float32)
    return Targets(labels.astype(np.float32), weights.astype(np.float32), bases, scale, offset)


def _running(start: float, terms: Array) -> Array:
    sums = np.concatenate([[start], terms])
    return np.cumsum(sums, out=sums)


def _deviation_and_mean(
    weight: Array | float, first: Array | float, second: Array | float
) -> tuple[Array, Array]:
    weight = np.where(weight, weight, 1)
    mean = first / weight
    return np.sqrt(np.maximum(second / weight - mean**2, 0)), mean
