"""What each column is worth, judged on a random sample of rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.evaluation.groups import GroupMetrics, mean_auc
from manyhot.models.losses import DEFAULT_LOSS, LOSSES
from manyhot.models.losses.loss import Loss

_SAMPLE_ROWS, _SAMPLE_FEATURES = 50_000, 1 << 20
_SCORED_FEATURES = 1 << 27
_FOLDS = 5
_MAX_CLASSES = 5
_MIN_ROWS, _MIN_PER_CLASS = 50, 10
# Honest columns of click logs stay far below this AUC or, for regression, explained variance.
SUSPICIOUS = 0.95


class Sample:
    """Every row of positive weight has the same chance to be in it."""

    def __init__(self, passes: int) -> None:
        """`passes` is how often it will be scored whole."""
        self._most_features = min(_SAMPLE_FEATURES, _SCORED_FEATURES // passes)
        self._random = np.random.default_rng(0)
        self._keys = np.empty(0)
        self._cutoff = 1.0
        self.batch: Batch | None = None

    def add(self, batch: Batch) -> None:
        keys = self._random.random(len(batch))
        chosen = np.flatnonzero((keys < self._cutoff) & (batch.weights > 0))
        if not len(chosen):
            return
        held = Batch.join([*([] if self.batch is None else [self.batch]), batch.take(chosen)])
        keys = np.concatenate([self._keys, keys[chosen]])
        order = np.argsort(keys)
        fitting = np.searchsorted(
            np.cumsum(np.diff(held.offsets)[order]), self._most_features, "right"
        )
        if (size := min(max(int(fitting), 1), _SAMPLE_ROWS)) < len(order):
            self._cutoff = keys[order[size]]
        self.batch, self._keys = held.take(order[:size]), keys[order[:size]]


class Importance:
    """The rise in loss when each row gets some fields from another. Rows are in random order.

    An `additive` model need score only the fields that move.
    """

    def __init__(
        self, sample: Batch, score: Callable[[Batch], Array], loss: Loss, *, additive: bool
    ) -> None:
        self._sample, self._score, self._loss, self._additive = sample, score, loss, additive
        self._examples, self._outputs = sample.examples, score(sample)

    def of(self, fields: list[int]) -> float:
        sample = self._sample
        moved = np.logical_or.reduce([sample.fields == field for field in fields])
        if self._additive:
            own = self._score(self._arranged(np.flatnonzero(moved), self._examples))
            outputs = self._outputs - own + np.roll(own, 1, 0)
        else:
            examples = (self._examples + moved) % len(sample)
            outputs = self._score(self._arranged(np.lexsort((sample.fields, examples)), examples))
        before, after = (self._loss.value(x, sample.labels) for x in (self._outputs, outputs))
        return float(np.average(after - before, weights=sample.weights))

    def _arranged(self, features: Array, examples: Array) -> Batch:
        sample = self._sample
        sizes = np.bincount(examples[features], minlength=len(sample))
        taken = {name: getattr(sample, name)[features] for name in ("fields", "ids", "values")}
        bases = None if self._additive else sample.bases
        return replace(
            sample, bases=bases, offsets=np.concatenate([[0], np.cumsum(sizes)]), **taken
        )


def strength_alone(sample: Batch, field: int, loss: Loss) -> float | None:
    """How well the column's values predict the label: an AUC, or the share of variance explained.

    Each row is predicted from other rows with its values, never from the model. So a column of
    unique IDs that the model has memorised does not look strong, and an unlearned leak does.
    With several labels or classes, it is the highest for any of them.
    """
    if loss.has_coupled_outputs:
        commonest = np.bincount(sample.labels.astype(np.int64)).argsort()[-_MAX_CLASSES:]
        targets = [(sample.labels == place, sample.weights) for place in commonest]
        loss = LOSSES[DEFAULT_LOSS]
    else:
        separate = loss.by_label(sample.labels, sample.labels, sample.weights)
        targets = [(labels, weights) for _, labels, weights in separate if weights.any()]
    found = (_strength(sample, field, loss.of_one_label, *target) for target in targets)
    return max((strength for strength in found if strength is not None), default=None)


def _strength(sample: Batch, field: int, loss: Loss, labels: Array, weights: Array) -> float | None:
    labels, weights = labels.astype(np.float64), weights / weights.mean()
    mean = np.average(labels, weights=weights)
    rarer_class = min(labels.sum(), len(labels) - labels.sum())
    if len(sample) < _MIN_ROWS or (loss.has_classes and rarer_class < _MIN_PER_CLASS):
        return None
    if not np.ptp(labels):
        return None
    own = np.flatnonzero(sample.fields == field)
    examples = np.searchsorted(sample.offsets, own, "right") - 1
    values = np.unique(sample.ids[own], return_inverse=True)[1]
    predicted = np.zeros(len(sample))
    for fold in range(_FOLDS):
        asked = examples % _FOLDS == fold
        known, rows = values[~asked], examples[~asked]
        totals = np.bincount(known, weights[rows], len(values)) + 0.01
        effects = np.bincount(known, weights[rows] * (labels[rows] - mean), len(values)) / totals
        # Of a cell's features, the one that says most: an exact ID rather than its range.
        strongest = np.argsort(np.abs(effects[values[asked]]))
        predicted[examples[asked][strongest]] = effects[values[asked]][strongest]
    if not loss.has_classes:
        errors, spread = (labels - mean - predicted) ** 2, (labels - mean) ** 2
        return float(1 - (weights * errors).sum() / (weights * spread).sum())
    metrics = GroupMetrics(loss)
    metrics.add(np.zeros(len(sample), np.int64), predicted, labels, weights)
    return mean_auc(metrics.result())[0]
