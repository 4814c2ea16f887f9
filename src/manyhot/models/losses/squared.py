"""Squared loss, for any number."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.label_columns import LabelColumn, Numbers
from manyhot.data.features.schema import Schema
from manyhot.kernels.compiler.jit import inline
from manyhot.models.losses.baseline import Baseline, Sums, by_row
from manyhot.models.losses.loss import Loss, Units, write_derivatives
from manyhot.models.losses.outliers import BoundedBaseline, usual_range


@inline
def _derivatives(outputs: Array, labels: Array, gradients: Array, curvatures: Array) -> None:
    for k in range(len(outputs)):
        write_derivatives(outputs[k] - labels[k], 1.0, k, gradients, curvatures)


class Squared(Loss):
    """The square of the error. Outputs are the predictions, and derivatives those of its half."""

    name = "squared"
    title = "Mean squared error"
    heading = "prediction"
    has_classes = False
    metric_titles: ClassVar = {"rmse": "RMSE", "mae": "Mean absolute error"}
    headline_metrics = ("rmse", "mae")
    terms = ("loss", "distance")
    row_derivatives = staticmethod(_derivatives)
    longest_step = math.inf
    has_dispersion = True

    def _values(self, outputs: Array, labels: Array) -> Array:
        squares: Array = np.square(outputs - labels, dtype=np.float64)
        return squares

    def units(self, labels: Array) -> Units:
        level, spread = usual_range(labels.reshape(len(labels), -1))
        unit = np.where(spread > 0, spread, np.maximum(np.abs(level), 1))
        return Units(level, unit, level, unit)

    def link(self, outputs: Array) -> Array:
        return outputs

    def unlink(self, predictions: Array) -> Array:
        return predictions

    def _label_column(self, schema: Schema) -> LabelColumn:
        return Numbers()

    def baseline(self) -> Baseline:
        return _Moments()

    def row_terms(self, outputs: Array, labels: Array) -> tuple[Array, ...]:
        return self.value(outputs, labels), np.abs(outputs - labels)

    def metrics(self, means: Mapping[str, Array]) -> dict[str, Array]:
        return {"rmse": np.sqrt(means["loss"]), "mae": means["distance"]}


class _Moments(BoundedBaseline):
    """`sums` are the first two moments of the distance from `origin`, the first labels' median.

    That keeps labels far from zero precise.
    """

    def absorbed(self, batch: Batch) -> Batch:
        if batch.bases is None:
            return batch
        return replace(batch, labels=batch.labels - by_row(batch.bases, batch.labels), bases=None)

    def _terms(self, labels: Array, bases: Array) -> tuple[Array, Array]:
        distances = labels - self.origin
        return distances, distances * distances

    def _scale_and_offset(self, sums: Sums) -> tuple[Any, Any]:
        weight = np.where(sums.known, sums.known, 1)
        mean = sums.first / weight
        return np.sqrt(np.maximum(sums.second / weight - mean**2, 0)), self.origin + mean

    def _scaled(self, labels: Array, bases: Array, before: Sums, after: Sums) -> tuple[Array, Any]:
        """A label is scaled by moments that include it, so that none can be far out."""
        scale, offset = self._shifted(after)
        return (labels - offset) / np.where(scale > 0, scale, 1), 0.0
