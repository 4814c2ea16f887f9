"""Logistic loss, for two classes and for rates."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.features.classes import (
    SomeClasses,
    TwoClasses,
    find_two_classes,
    is_one_of_many_numbers,
)
from manyhot.data.features.label_columns import LabelColumn, Numbers
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.kernels.compiler.elementary import exp
from manyhot.kernels.compiler.jit import inline, kernel, kernel_holding_gil
from manyhot.models.losses.baseline import Baseline, Sums, by_row
from manyhot.models.losses.loss import Loss, write_derivatives

# Predictions stay within 1.1e-7 of 0 and 1, which float32 still tells apart from them.
MAX_LOGIT = 16.0
_LEAST_CHANCE = math.exp(-MAX_LOGIT)
# Over the log of the strongest thinning, and small enough that its odds stay finite.
_MAX_BASE = 50.0


@inline
def _derivatives(logits: Array, labels: Array, gradients: Array, curvatures: Array) -> None:
    for k in range(len(logits)):
        chance = 1 / (1 + exp(-min(max(logits[k], -MAX_LOGIT), MAX_LOGIT)))
        write_derivatives(chance - labels[k], chance * (1 - chance), k, gradients, curvatures)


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

    def link(self, outputs: Array) -> Array:
        return probabilities(outputs)

    def unlink(self, predictions: Array) -> Array:
        chances = predictions.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
        logits: Array = np.log(chances / (1 - chances))
        return logits

    def with_classes(self, schema: Schema, log: Log, positives: Sequence[str]) -> Schema:
        if schema.trials is not None:
            if positives:
                raise InputError("--positive names a class, but with --trials a label is a count")
            return replace(schema, classes=(0, 1))
        label = schema.labels[0]
        # In a log sorted by label, one class may come much later than the other.
        blocks = log.repeatable().blocks(schema.selection(labelled=True))
        first = next(blocks)
        if len(positives) > 1 or (positives and is_one_of_many_numbers(positives[0], first, label)):
            return replace(schema, classes=(False, True), positives=tuple(positives))
        positive = positives[0] if positives else None
        if len(schema.labels) > 1:
            # Each column may have its own word for the negatives.
            return replace(schema, classes=(0, 1) if positive is None else (None, positive))
        classes = find_two_classes(itertools.chain([first], blocks), label, positive)
        return replace(schema, classes=classes)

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

    def _values(self, outputs: Array, labels: Array) -> Array:
        logits = np.clip(outputs, -MAX_LOGIT, MAX_LOGIT)
        losses: Array = np.log1p(np.exp(logits)) - labels * logits
        return losses

    def _label_column(self, schema: Schema) -> LabelColumn:
        if schema.trials is not None:
            return Numbers(least=0)
        assert schema.classes is not None
        if schema.positives:
            return SomeClasses(schema.positives, schema.rules)
        return TwoClasses(schema.classes, schema.rules)


def probabilities(logits: Array) -> Array:
    chances = np.empty(logits.shape)
    _write_probabilities(np.ascontiguousarray(logits, np.float64).ravel(), chances.ravel())
    return chances


@kernel
def _write_probabilities(logits: Array, out: Array) -> None:
    for i in range(len(logits)):
        out[i] = 1 / (1 + exp(-min(max(logits[i], -MAX_LOGIT), MAX_LOGIT)))


@kernel_holding_gil
def write_both_probabilities(logits: Array, out: Array) -> None:
    """Those of the negative class and of the positive. For one request, NumPy is too slow."""
    for row in range(len(logits)):
        chance = 1 / (1 + math.exp(-min(max(logits[row], -MAX_LOGIT), MAX_LOGIT)))
        out[row, 0] = 1 - chance
        out[row, 1] = chance


class _LogOdds(Baseline):
    """`sums` are the weights of the positives, and of the negatives as if no row had a base."""

    def _terms(self, labels: Array, bases: Array) -> tuple[Array, Array]:
        negatives = np.subtract(1, labels, dtype=np.float64)
        if bases.any():
            negatives *= by_row(np.exp(np.clip(bases, -_MAX_BASE, _MAX_BASE)), labels)
        return labels, negatives

    def _scale_and_offset(self, sums: Sums) -> tuple[Any, Any]:
        """The odds are as if a row of each class had come first."""
        return 1.0, np.log((sums.first + sums.one_row) / (sums.second + sums.one_row))
