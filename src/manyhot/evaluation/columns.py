"""What each column is worth, judged on a random sample of rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.evaluation.metrics import Metrics, row_losses

_SAMPLE_ROWS, _SAMPLE_FEATURES = 50_000, 1 << 20
_FOLDS = 5
_MIN_ROWS, _MIN_PER_CLASS = 50, 10
# Honest columns of click logs stay far below this AUC or, for regression, explained variance.
SUSPICIOUS = 0.95


class Sample:
    """Every row of positive weight has the same chance to be in it."""

    def __init__(self) -> None:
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
            np.cumsum(np.diff(held.offsets)[order]), _SAMPLE_FEATURES, "right"
        )
        if (size := min(max(int(fitting), 1), _SAMPLE_ROWS)) < len(order):
            self._cutoff = keys[order[size]]
        self.batch, self._keys = held.take(order[:size]), keys[order[:size]]


def importance(
    sample: Batch, fields: list[int], score: Callable[[Batch], Array], loss: str
) -> float:
    """The rise in loss when each row gets these fields from another. Rows are in random order."""
    moved = np.isin(sample.fields, fields)
    examples = (sample.examples + moved) % len(sample)
    order = np.lexsort((sample.fields, examples))
    offsets = np.concatenate([[0], np.cumsum(np.bincount(examples, minlength=len(sample)))])
    features = {name: getattr(sample, name)[order] for name in ("fields", "ids", "values")}
    before, after = (
        row_losses(loss, score(batch), sample.labels)
        for batch in (sample, replace(sample, offsets=offsets, **features))
    )
    return float(np.average(after - before, weights=sample.weights))


def strength_alone(sample: Batch, field: int, loss: str) -> float | None:
    """How well the column's values predict the label: an AUC, or the share of variance explained.

    Each row is predicted from other rows with its values, never from the model. So a column of
    unique IDs that the model has memorised does not look strong, and an unlearned leak does.
    """
    labels, weights = sample.labels.astype(np.float64), sample.weights / sample.weights.mean()
    mean = np.average(labels, weights=weights)
    rarer_class = min(labels.sum(), len(labels) - labels.sum())
    if len(sample) < _MIN_ROWS or (loss == "logistic" and rarer_class < _MIN_PER_CLASS):
        return None
    if not np.ptp(labels):
        return None
    own = sample.fields == field
    examples, values = sample.examples[own], np.unique(sample.ids[own], return_inverse=True)[1]
    predicted = np.zeros(len(sample))
    for fold in range(_FOLDS):
        asked = examples % _FOLDS == fold
        known, rows = values[~asked], examples[~asked]
        totals = np.bincount(known, weights[rows], len(values)) + 0.01
        effects = np.bincount(known, weights[rows] * (labels[rows] - mean), len(values)) / totals
        # Of a cell's features, the one that says most: an exact ID rather than its range.
        strongest = np.argsort(np.abs(effects[values[asked]]))
        predicted[examples[asked][strongest]] = effects[values[asked]][strongest]
    if loss == "squared":
        errors, spread = (labels - mean - predicted) ** 2, (labels - mean) ** 2
        return float(1 - (weights * errors).sum() / (weights * spread).sum())
    metrics = Metrics()
    metrics.add(10 * predicted, labels, weights)
    return metrics.auc
