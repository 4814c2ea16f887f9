"""Find the columns that give the label away."""

from collections.abc import Collection

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.models.losses import loss_of
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import auc, defined

# Honest columns of click logs stay far below this AUC or, for regression, R².
SUSPICIOUS = 0.95
# A training warns unasked, and so wants this AUC, for every label or class. The best honest columns
# of easy tables pass the first bound, and not this one.
_NEARLY_PERFECT_AUC = 0.98
_FOLDS = 5
_MAX_CLASSES = 5
_MIN_ROWS, _MIN_PER_CLASS = 50, 10
# It keeps the effect of a value that no other fold has at zero.
_PRIOR_WEIGHT = 0.01


def leaking_columns(schema: Schema, sample: Batch, names: Collection[str]) -> list[str]:
    """Those of the `names` that alone predict the sample's labels almost perfectly."""
    loss = loss_of(schema)
    bound = _NEARLY_PERFECT_AUC if loss.has_classes else SUSPICIOUS
    return [
        name
        for field, name in enumerate(schema.names)
        if name in names and min(_strengths(sample, field, loss), default=0) > bound
    ]


def strength_alone(sample: Batch, field: int, loss: Loss) -> float | None:
    """How well the column's values predict the label: an AUC, or an R² of the labels' ranks.

    Each row is predicted from other rows with its values, never from the model. So a column of
    unique IDs that the model has memorised does not look strong, and an unlearned leak does.
    With several labels or classes, it is the highest for any of them.
    """
    return max(_strengths(sample, field, loss), default=None)


def _strengths(sample: Batch, field: int, loss: Loss) -> list[float]:
    """One for each label, or each of the commonest classes, that has enough rows."""
    if loss.has_coupled_outputs:
        commonest = np.bincount(sample.labels.astype(np.int64)).argsort()[-_MAX_CLASSES:]
        targets = [(sample.labels == place, sample.weights) for place in commonest]
    else:
        separate = loss.by_label(sample.labels, sample.labels, sample.weights)
        targets = [(labels, weights) for _, labels, weights in separate if weights.any()]
    found = (_strength(sample, field, loss, *target) for target in targets)
    return [strength for strength in found if strength is not None]


def _strength(sample: Batch, field: int, loss: Loss, labels: Array, weights: Array) -> float | None:
    labels, weights = labels.astype(np.float64), weights / weights.mean()
    if not loss.has_classes:
        # By rank, since a range of values says little about the few labels that are far out.
        labels = np.sort(labels).searchsorted(labels) / len(labels)
    mean = np.average(labels, weights=weights)
    rarer_class = min(labels.sum(), len(labels) - labels.sum())
    if len(sample) < _MIN_ROWS or (loss.has_classes and rarer_class < _MIN_PER_CLASS):
        return None
    if not np.ptp(labels):
        return None
    predicted = _effects_in_other_folds(sample, field, labels - mean, weights)
    if not loss.has_classes:
        errors, spread = (labels - mean - predicted) ** 2, (labels - mean) ** 2
        return float(1 - (weights * errors).sum() / (weights * spread).sum())
    ranks = np.unique(predicted, return_inverse=True)[1]
    negatives, positives = (np.bincount(ranks, weights * x) for x in (1 - labels, labels))
    return defined(auc(negatives, positives, np.zeros(1, int))[0])


def _effects_in_other_folds(sample: Batch, field: int, errors: Array, weights: Array) -> Array:
    """For each row, the mean error of the other folds' rows that have its value."""
    own = np.flatnonzero(sample.fields == field)
    rows = np.searchsorted(sample.offsets, own, "right") - 1
    values = np.unique(sample.ids[own], return_inverse=True)[1]
    in_fold = values * _FOLDS + rows % _FOLDS

    def in_others(terms: Array) -> Array:
        sums: Array = np.bincount(values, terms)[values] - np.bincount(in_fold, terms)[in_fold]
        return sums

    effects = in_others((weights * errors)[rows]) / (in_others(weights[rows]) + _PRIOR_WEIGHT)
    # Of a cell's features, the one that says most: an exact ID rather than its range.
    strongest = np.argsort(np.abs(effects))
    predicted = np.zeros(len(sample))
    predicted[rows[strongest]] = effects[strongest]
    return predicted
