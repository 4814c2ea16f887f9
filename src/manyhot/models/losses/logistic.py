"""Logistic loss, for two classes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.features.labels import LabelReader, TwoClassReader, find_two_classes
from manyhot.data.features.schema import Classes
from manyhot.kernels.compiler.elementary import exp
from manyhot.kernels.compiler.jit import inline, kernel_holding_gil
from manyhot.models.losses.baseline import Baseline, Sums
from manyhot.models.losses.loss import Loss

# Predictions stay within 1.1e-7 of 0 and 1, which float32 still tells apart from them.
MAX_LOGIT = 16.0


@inline
def _derivatives(logits: Array, labels: Array, slopes: Array, curvatures: Array) -> None:
    for k in range(len(logits)):
        chance = 1 / (1 + exp(-min(max(logits[k], -MAX_LOGIT), MAX_LOGIT)))
        slopes[k] = chance - labels[k]
        curvatures[k] = chance * (1 - chance)


class Logistic(Loss):
    """The negative log of the probability given to the label. Outputs are logits."""

    name = "logistic"
    title = "Log loss"
    heading = "probability"
    has_classes = True
    metric_titles: ClassVar = {
        "log_loss": "Log loss",
        "auc": "AUC",
        "normalized_entropy": "Normalized entropy",
        "calibration": "Calibration",
    }
    headline_metrics = ("log_loss", "auc")
    terms = ("loss", "label", "prediction")
    row_derivatives = staticmethod(_derivatives)

    def value(self, outputs: Array, labels: Array) -> Array:
        against_label = np.clip(outputs, -MAX_LOGIT, MAX_LOGIT) * (1 - 2 * labels)
        losses: Array = np.log1p(np.exp(against_label))
        return losses

    def link(self, outputs: Array) -> Array:
        return probabilities(outputs)

    def label_reader(self, classes: Classes | None) -> LabelReader:
        assert classes is not None
        return TwoClassReader(classes)

    def find_classes(self, blocks: Iterable[Cells], column: str, positive: str | None) -> Classes:
        return find_two_classes(blocks, column, positive)

    def baseline(self) -> Baseline:
        return _LogOdds()

    def row_terms(self, outputs: Array, labels: Array) -> tuple[Array, ...]:
        return self.value(outputs, labels), labels, self.link(outputs)

    def metrics(self, means: Mapping[str, Array]) -> dict[str, Array]:
        rate = np.minimum(means["label"], 1)
        entropy = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)
        return {
            "log_loss": means["loss"],
            "normalized_entropy": means["loss"] / entropy,
            "calibration": np.where(rate > 0, means["prediction"] / rate, np.nan),
        }


def probabilities(logits: Array) -> Array:
    chances: Array = 1 / (1 + np.exp(-np.clip(logits, -MAX_LOGIT, MAX_LOGIT)))
    return chances


@kernel_holding_gil
def write_both_probabilities(logits: Array, out: Array) -> None:
    """Those of the negative class and of the positive. For one request, NumPy is too slow."""
    for row in range(len(logits)):
        chance = 1 / (1 + math.exp(-min(max(logits[row], -MAX_LOGIT), MAX_LOGIT)))
        out[row, 0] = 1 - chance
        out[row, 1] = chance


class _LogOdds(Baseline):
    """`sums` are the weights of the positives, and of the negatives before any thinning."""

    def _bounded(self, labels: Array, *, first_pass: bool) -> Array:
        return labels

    def _terms(self, labels: Array) -> tuple[Array, Array]:
        return labels, (1.0 - labels.astype(np.float64)) / self.negative_rate

    def _scale_and_offset(self, sums: Sums) -> tuple[Any, Any]:
        """The odds are as if a row of each class had come first."""
        one_row = np.where(sums.rows, sums.weight, 1) / np.maximum(sums.rows, 1)
        return 1.0, np.log((sums.first + one_row) / (sums.second + one_row))

    def _scaled(self, labels: Array, scale: Any, offset: Any) -> tuple[Array, Array | float]:
        return labels, offset - math.log(self.negative_rate)
