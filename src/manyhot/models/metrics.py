"""Metrics over any number of rows, in fixed memory."""

from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.losses.logistic import MAX_LOGIT, probabilities
from manyhot.models.losses.loss import Loss

_BINS = 1 << 19
_BINS_PER_LOGIT = (_BINS - 1) / (2 * MAX_LOGIT)


class Metrics:
    """A loss's metrics, weighted by row. The AUC counts logits less than 6e-5 apart as ties."""

    def __init__(self, loss: Loss) -> None:
        self.rows = 0
        self._loss = loss
        self._sums = np.zeros(1 + len(loss.terms))  # of the weights, and of each weighted term
        self._histogram = np.zeros(2 * _BINS if loss.has_classes else 0)

    def add(self, outputs: Array, labels: Array, weights: Array) -> None:
        self.rows += len(labels)
        self._sums[0] += weights.sum()
        for place, term in enumerate(self._loss.row_terms(outputs, labels), 1):
            self._sums[place] += (weights * term).sum()
        if self._loss.has_classes:
            _count_in_bins(outputs, labels, weights, self._histogram)

    @property
    def loss(self) -> float | None:
        """The mean loss."""
        weight, loss = self._sums[:2].tolist()
        return loss / weight if weight else None

    def figures(self) -> dict[str, float | None]:
        """Every metric of the loss. One that the rows leave undefined is None."""
        found = metrics_from_sums(self._loss, self._sums[:, None])
        if self._loss.has_classes:
            _, negatives, positives = self.distribution()
            first = np.zeros(1, int)
            found["auc"] = auc(negatives, positives, first) if len(negatives) else first * np.nan
        return {name: defined(found[name][0]) for name in self._loss.metric_titles}

    def headline(self) -> dict[str, float | None]:
        figures = self.figures()
        return {name: figures[name] for name in self._loss.headline_metrics}

    def distribution(self) -> tuple[Array, Array, Array]:
        """The probabilities that occur, rising, and the weight of each label at them."""
        weights = self._histogram.reshape(-1, 2)
        bins = np.flatnonzero(weights[:, 0] + weights[:, 1])
        logits = (bins + 0.5) / _BINS_PER_LOGIT - MAX_LOGIT
        return probabilities(logits), weights[bins, 0], weights[bins, 1]

    def to_saved(self) -> dict[str, Array]:
        return {"rows": np.array(self.rows), "sums": self._sums, "histogram": self._histogram}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.rows = int(saved["rows"])
        self._sums[:] = saved["sums"]
        self._histogram[:] = saved["histogram"]


@kernel
def _count_in_bins(logits: Array, labels: Array, weights: Array, histogram: Array) -> None:
    """Each bin is the weight of its negatives, and then that of its positives."""
    for row in range(len(logits)):
        above_least = logits[row] + MAX_LOGIT
        place = int(min(above_least, 2 * MAX_LOGIT) * _BINS_PER_LOGIT) if above_least > 0 else 0
        histogram[2 * place] += weights[row] * (1 - labels[row])
        histogram[2 * place + 1] += weights[row] * labels[row]


def weighted_terms(loss: Loss, outputs: Array, labels: Array, weights: Array) -> Array:
    """A matrix of the weights and each of the loss's terms times them, with a column per row."""
    return np.stack([weights, *(weights * term for term in loss.row_terms(outputs, labels))])


def metrics_from_sums(loss: Loss, sums: Array) -> dict[str, Array]:
    """All but the AUC, for each column of summed `weighted_terms`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return loss.metrics(dict(zip(loss.terms, sums[1:] / sums[0], strict=True)))


def auc(negatives: Array, positives: Array, starts: Array) -> Array:
    """The AUC of each group, or NaN, from the weight of each label at the group's rising logits.

    The groups lie one after another, and begin at `starts`.
    """
    sizes = np.diff(starts, append=len(negatives))
    all_negatives = np.add.reduceat(negatives, starts)
    with np.errstate(divide="ignore", invalid="ignore"):
        # As shares of the group's own, so that one running sum serves groups of any weight.
        shares = np.nan_to_num(negatives / np.repeat(all_negatives, sizes))
        before = np.cumsum(shares) - shares
        below = before - np.repeat(before[starts], sizes) + shares / 2
        areas = np.add.reduceat(positives * below, starts) / np.add.reduceat(positives, starts)
    return np.where(all_negatives > 0, areas, np.nan)


def defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
