"""Poisson loss, for counts and for amounts that are never negative."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.label_columns import LabelColumn, Numbers
from manyhot.data.features.schema import Schema
from manyhot.kernels.compiler.elementary import exp
from manyhot.kernels.compiler.jit import inline
from manyhot.models.losses.baseline import Baseline, Sums, by_row
from manyhot.models.losses.loss import Loss, Units, write_derivatives
from manyhot.models.losses.outliers import BoundedBaseline, usual_range

# A little over the log of the largest label.
_MAX_LOG = 70.0


@inline
def _derivatives(logs: Array, labels: Array, gradients: Array, curvatures: Array) -> None:
    for k in range(len(logs)):
        mean = exp(min(max(logs[k], -_MAX_LOG), _MAX_LOG))
        write_derivatives(mean - labels[k], mean, k, gradients, curvatures)


class Poisson(Loss):
    """The Poisson deviance. Outputs are logs of the means, and derivatives those of its half.

    The noise is taken to grow with the mean by a factor that is estimated, so the unit of an
    amount does not matter.
    """

    name = "poisson"
    title = "Poisson deviance"
    heading = "prediction"
    has_classes = False
    metric_titles: ClassVar = {
        "deviance": "Poisson deviance",
        "rmse": "RMSE",
        "mae": "Mean absolute error",
        "calibration": "Calibration",
    }
    headline_metrics = ("deviance", "calibration")
    terms = ("loss", "square", "distance", "label", "prediction")
    row_derivatives = staticmethod(_derivatives)
    has_dispersion = True

    def units(self, labels: Array) -> Units:
        labels = labels.reshape(len(labels), -1)
        median, spread = usual_range(labels)
        usual = np.minimum(labels, median + spread)
        unit = _noise_over_mean(np.nansum(usual, 0), np.nansum(usual**2, 0), len(labels))
        return Units(np.zeros(1), unit, np.log(unit), np.ones(len(unit)))

    def link(self, outputs: Array) -> Array:
        return _means(outputs)

    def unlink(self, predictions: Array) -> Array:
        logs: Array = np.log(predictions.clip(min=math.exp(-_MAX_LOG)))
        return logs

    def baseline(self) -> Baseline:
        return _LogMean()

    def row_terms(self, outputs: Array, labels: Array) -> tuple[Array, ...]:
        means = self.link(outputs)
        errors = means - labels
        return self.value(outputs, labels), errors * errors, np.abs(errors), labels, means

    def metrics(self, means: Mapping[str, Array]) -> dict[str, Array]:
        return {
            "deviance": means["loss"],
            "rmse": np.sqrt(means["square"]),
            "mae": means["distance"],
            "calibration": np.where(
                means["label"] > 0, means["prediction"] / means["label"], np.nan
            ),
        }

    def _values(self, outputs: Array, labels: Array) -> Array:
        logs = np.clip(outputs, -_MAX_LOG, _MAX_LOG)
        own_logs = np.log(np.where(labels > 0, labels, 1))
        deviances: Array = 2 * (labels * (own_logs - logs) - labels + np.exp(logs))
        return deviances

    def _label_column(self, schema: Schema) -> LabelColumn:
        return Numbers(least=0)


def _means(logs: Array) -> Array:
    means: Array = np.exp(np.clip(logs, -_MAX_LOG, _MAX_LOG))
    return means


def _noise_over_mean(total: Any, squares: Any, weight: Any) -> Array:
    """The labels' variance over their mean. Constant labels give their mean, and zeros give 1."""
    mean = total / np.where(weight > 0, weight, 1)
    ratio = squares / np.where(total > 0, total, 1) - mean
    return np.where(ratio > 1e-9 * mean, ratio, np.where(mean > 0, mean, 1))


class _LogMean(BoundedBaseline):
    """`sums` are the first two moments of the labels."""

    def absorbed(self, batch: Batch) -> Batch:
        """An offset is the log of an exposure, and a count is a rate that weighs as much."""
        if batch.bases is None:
            return batch
        exposures = _means(batch.bases)
        labels = batch.labels / by_row(exposures, batch.labels)
        return replace(batch, labels=labels, weights=batch.weights * exposures, bases=None)

    def _terms(self, labels: Array, bases: Array) -> tuple[Array, Array]:
        return labels, labels * labels

    def _scale_and_offset(self, sums: Sums) -> tuple[Any, Any]:
        """The mean is as if half of a usual event had come first."""
        one_row = sums.one_row
        prior = one_row * self._unit(sums) / 2
        return 1.0, np.log((sums.first + prior) / (sums.known + one_row))

    def _scaled(self, labels: Array, bases: Array, before: Sums, after: Sums) -> tuple[Array, Any]:
        unit = self._unit(after)
        return labels / unit, self._shifted(before)[1] - np.log(unit)

    def _unit(self, sums: Sums) -> Array:
        """Before the first event, the first rows' record stands in, so that no unit is assumed."""
        unit = _noise_over_mean(sums.first, sums.second, sums.known)
        return np.where((sums.first > 0) | (self.record == 0), unit, self.record)
