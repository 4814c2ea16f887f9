"""Logistic loss, for two classes."""

import math
from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.labels import LabelReader, TwoClassReader, find_two_classes
from manyhot.data.features.schema import Classes
from manyhot.kernels.compiler.jit import kernel, kernel_holding_gil
from manyhot.models.losses.baseline import Baseline, Targets
from manyhot.models.losses.loss import Loss

# Predictions stay within 1.1e-7 of 0 and 1, which float32 still tells apart from them.
MAX_LOGIT = 16.0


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

    def value(self, outputs: Array, labels: Array) -> Array:
        against_label = np.clip(outputs, -MAX_LOGIT, MAX_LOGIT) * (1 - 2 * labels)
        losses: Array = np.log1p(np.exp(against_label))
        return losses

    def derivatives(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        chances = self.link(outputs)
        return chances - labels, chances * (1 - chances)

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

    def scale_and_offset(self) -> tuple[float, float]:
        unit = self.weight / self.rows if self.rows else 1.0
        return 1.0, math.log((self.sums[0] + unit) / (self.sums[1] + unit))

    def take_in(self, batch: Batch) -> Targets:
        labels = batch.labels.astype(np.float32, copy=False)
        weights = np.empty(len(batch), np.float32)
        log_odds = np.empty(len(batch))
        before = (self.weight, *self.sums)
        after = _running_log_odds(
            labels, batch.weights, self.rows, before, float(self.negative_rate), weights, log_odds
        )
        self.weight = after[0]
        self.sums = after[1:]
        self.rows += len(batch)
        self.positives += int(np.count_nonzero(labels))
        return self._targets(labels, weights, log_odds)

    def revisit(self, batch: Batch) -> Targets:
        labels = batch.labels.astype(np.float32, copy=False)
        return self._targets(labels, self.relative_weights(batch), self.scale_and_offset()[1])

    def _targets(self, labels: Array, weights: Array, log_odds: Array | float) -> Targets:
        bases = np.full(len(labels), log_odds, np.float32)
        bases -= math.log(self.negative_rate)
        return Targets(labels, weights, bases, 1.0, log_odds)


@kernel
def _running_log_odds(
    labels: Array,
    weights: Array,
    rows: int,
    sums: tuple[float, float, float],
    negative_rate: float,
    relative: Array,
    log_odds: Array,
) -> tuple[float, float, float]:
    """Write each row's weight over the mean so far, and the log odds from before its label.

    `sums` are the weight of the `rows` so far, of their positives, and of their negatives before
    thinning. They are returned updated. The odds are as if a row of each class had come first.
    """
    total, positive, negative = sums
    for row in range(len(labels)):
        total += weights[row]
        unit = total / (rows + row + 1)
        relative[row] = weights[row] / unit
        log_odds[row] = math.log((positive + unit) / (negative + unit))
        positive += weights[row] * labels[row]
        negative += weights[row] * (1 - labels[row]) / negative_rate
    return total, positive, negative
