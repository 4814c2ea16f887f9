"""Softmax loss, for one of several classes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.features.classes import ManyClasses, gather_classes, words_with_faults
from manyhot.data.features.label_columns import LabelColumn
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.kernels.compiler.elementary import exp
from manyhot.kernels.compiler.jit import inline
from manyhot.models.losses.baseline import Baseline, Sums
from manyhot.models.losses.loss import Loss

# No class is further below the likeliest, so none gets a probability that rounds to 0.
_MAX_GAP = 32.0
_LEAST_CURVATURE = 1e-7


@inline
def _derivatives(logits: Array, labels: Array, gradients: Array, curvatures: Array) -> None:
    """The curvatures leave out how one class's logit moves another's gradient."""
    highest = logits[0]
    for k in range(len(logits)):
        highest = max(highest, logits[k])
    total = 0.0
    for k in range(len(logits)):
        gradients[k] = exp(max(logits[k] - highest, -_MAX_GAP))
        total += gradients[k]
    for k in range(len(logits)):
        chance = gradients[k] / total
        gradients[k] = chance - (k == labels[0])
        curvatures[k] = max(chance * (1 - chance), _LEAST_CURVATURE)


class Softmax(Loss):
    """The negative log of the probability given to the class. Outputs are a logit for each."""

    name = "softmax"
    title = "Log loss"
    heading = "probability"
    has_classes = True
    has_coupled_outputs = True
    metric_titles: ClassVar = {"log_loss": "Log loss", "accuracy": "Accuracy"}
    headline_metrics = ("log_loss", "accuracy")
    terms = ("loss", "hit")
    row_derivatives = staticmethod(_derivatives)

    def output_names(self, schema: Schema) -> tuple[str, ...]:
        return tuple(map(str, schema.classes or ()))

    def link(self, outputs: Array) -> Array:
        chances: Array = np.exp(_below_highest(outputs))
        chances /= chances.sum(-1, keepdims=True)
        return chances

    def unlink(self, predictions: Array) -> Array:
        logits: Array = np.log(predictions.clip(min=math.exp(-_MAX_GAP)))
        return logits

    def with_classes(self, schema: Schema, log: Log, positives: Sequence[str]) -> Schema:
        """Every class needs its output from the start, so all labels are read first."""
        if positives:
            raise InputError("--positive makes two classes, but --loss softmax keeps all of them")
        (label,) = schema.labels
        search = partial(words_with_faults, column=label)
        found = log.repeatable().survey(schema.selection(labelled=True), search)
        classes = gather_classes(pair for pairs in found for pair in pairs)
        if len(classes) < 2:
            raise InputError(f"column {label!r} of {log.name} has fewer than two classes")
        return replace(schema, classes=classes)

    def baseline(self) -> Baseline:
        return _LogShares(classes=len(self.names))

    def row_terms(self, outputs: Array, labels: Array) -> tuple[Array, ...]:
        return self.value(outputs, labels), outputs.argmax(1) == labels

    def metrics(self, means: Mapping[str, Array]) -> dict[str, Array]:
        return {"log_loss": means["loss"], "accuracy": means["hit"]}

    def _values(self, outputs: Array, labels: Array) -> Array:
        logits = _below_highest(outputs)
        own = logits[np.arange(len(logits)), labels.astype(np.int64)]
        losses: Array = np.log(np.exp(logits).sum(1)) - own
        return losses

    def _label_column(self, schema: Schema) -> LabelColumn:
        assert schema.classes is not None
        return ManyClasses(schema.classes, schema.rules)


def _below_highest(logits: Array) -> Array:
    gaps: Array = np.maximum(logits - logits.max(-1, keepdims=True), -_MAX_GAP)
    return gaps


@dataclass
class _LogShares(Baseline):
    """The first of the `sums` has the weight of each class."""

    classes: int = 0

    def _terms(self, labels: Array, bases: Array) -> tuple[Array, Array]:
        return labels[:, None] == np.arange(self.classes), np.zeros((len(labels), 1))

    def _scale_and_offset(self, sums: Sums) -> tuple[Any, Any]:
        """The shares are as if a row of each class had come first."""
        return 1.0, np.log((sums.first + sums.one_row) / (sums.known + sums.one_row))
