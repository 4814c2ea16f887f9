"""Judge each of several classes against the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.models.losses.logistic import Logistic
from manyhot.models.metrics import BINS, LabelMetrics, defined, mean_of

CLASS_TITLES = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "auc": "AUC",
    "calibration": "Calibration",
}
MEAN_TITLES = {"macro_f1": "Macro F1", "macro_auc": "Macro AUC"}
_BINS_OF_ALL_CLASSES = 1 << 23


class ClassMetrics:
    """Each class's metrics, weighted by row. A row is predicted to be of its likeliest class.

    Attributes:
        likeliest: the probability of that class, against whether it was right.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        bins = min(_BINS_OF_ALL_CLASSES // len(names), BINS)
        self._against_rest = [LabelMetrics(Logistic(), bins) for _ in names]
        self.likeliest = LabelMetrics(Logistic())
        self._rows = np.zeros(len(names), np.int64)
        # The weight of the rows that are of each class, that are predicted to be, and of both.
        self._true, self._predicted, self._hits = np.zeros((3, len(names)))

    def add(self, chances: Array, labels: Array, weights: Array) -> None:
        size = len(self._names)
        true = labels.astype(np.int64)
        predicted = chances.argmax(1)
        is_hit = predicted == true
        self._rows += np.bincount(true[weights > 0], minlength=size)
        self._true += np.bincount(true, weights, size)
        self._predicted += np.bincount(predicted, weights, size)
        self._hits += np.bincount(true, weights * is_hit, size)
        for place, metrics in enumerate(self._against_rest):
            metrics.add(_log_odds(chances[:, place]), (true == place).astype(np.float32), weights)
        self.likeliest.add(_log_odds(chances.max(1)), is_hit.astype(np.float32), weights)

    def summary(self) -> dict[str, Any]:
        """Each class's figures, the commonest first, and their means where they are defined."""
        with np.errstate(invalid="ignore"):
            precision = self._hits / self._predicted
            recall = self._hits / self._true
            f1 = 2 * self._hits / (self._predicted + self._true)
        classes: dict[str, dict[str, Any]] = {}
        for place in np.argsort(-self._rows, kind="stable"):
            figures = self._against_rest[place].figures()
            classes[self._names[place]] = {
                "rows": int(self._rows[place]),
                "precision": defined(precision[place]),
                "recall": defined(recall[place]),
                "f1": defined(f1[place]),
                "auc": figures["auc"],
                "calibration": figures["calibration"],
            }
        return {
            "macro_f1": mean_of(own["f1"] for own in classes.values()),
            "macro_auc": mean_of(own["auc"] for own in classes.values()),
            "classes": classes,
        }


def _log_odds(chances: Array) -> Array:
    with np.errstate(divide="ignore"):
        log_odds: Array = np.log(chances / (1 - chances))
    return log_odds
