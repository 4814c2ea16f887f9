"""Metrics over any number of rows, in fixed memory."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import prefetch
from manyhot.models.losses.logistic import MAX_LOGIT, probabilities
from manyhot.models.losses.loss import Loss

BINS = 1 << 19
_AHEAD = 32


class Metrics:
    """A loss's metrics, weighted by row. With several labels, each is the mean over them."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        count = loss.output_count if loss.has_several_labels else 1
        self.labels = [LabelMetrics(loss.of_one_label) for _ in range(count)]

    def add(self, outputs: Array, labels: Array, weights: Array) -> Array:
        """Returns each row's loss."""
        if not self._loss.has_several_labels:
            return self.labels[0].add(outputs, labels, weights)
        separate = self._loss.by_label(outputs, labels, weights)
        for metrics, scored in zip(self.labels, separate, strict=True):
            metrics.add(*scored)
        return self._loss.value(outputs, labels)

    @property
    def rows(self) -> int:
        return self.labels[0].rows

    @property
    def loss(self) -> float | None:
        """The mean loss."""
        return mean_of(metrics.loss for metrics in self.labels)

    def figures(self) -> dict[str, Any]:
        """Every metric, or None where undefined. Several labels have their own under `labels`."""
        return self._figures(self._loss.metric_titles)

    def headline(self) -> dict[str, Any]:
        return self._figures(self._loss.headline_metrics)

    def to_saved(self) -> dict[str, Array]:
        each = [metrics.to_saved() for metrics in self.labels]
        return {name: np.stack([saved[name] for saved in each]) for name in each[0]}

    def restore(self, saved: Mapping[str, Array]) -> None:
        for place, metrics in enumerate(self.labels):
            metrics.restore({name: saved[name][place] for name in metrics.to_saved()})

    def _figures(self, names: Collection[str]) -> dict[str, Any]:
        each = [metrics.figures() for metrics in self.labels]
        figures: dict[str, Any] = {name: mean_of(found[name] for found in each) for name in names}
        if self._loss.has_several_labels:
            own = [{name: found[name] for name in names} for found in each]
            figures["labels"] = dict(zip(self._loss.names, own, strict=True))
        return figures


class LabelMetrics:
    """One label's metrics. The AUC counts logits in one of the `bins` as ties: 6e-5 by default."""

    def __init__(self, loss: Loss, bins: int = BINS) -> None:
        self.rows = 0
        self._loss = loss
        self._sums = np.zeros(1 + len(loss.terms))  # of the weights, and of each weighted term
        self._histogram = np.zeros(2 * bins if loss.is_binary else 0)
        self._bins_per_logit = (bins - 1) / (2 * MAX_LOGIT)

    def add(self, outputs: Array, labels: Array, weights: Array) -> Array:
        """Returns each row's loss."""
        self.rows += len(labels)
        self._sums[0] += weights.sum()
        terms = self._loss.row_terms(outputs, labels)
        for place, term in enumerate(terms, 1):
            self._sums[place] += (weights * term).sum()
        if self._loss.is_binary:
            _count_in_bins(outputs, labels, weights, self._bins_per_logit, self._histogram)
        return terms[0]

    @property
    def loss(self) -> float | None:
        """The mean loss."""
        weight, loss = self._sums[:2].tolist()
        return loss / weight if weight else None

    def figures(self) -> dict[str, float | None]:
        """Every metric of the loss. One that the rows leave undefined is None."""
        found = metrics_from_sums(self._loss, self._sums[:, None])
        if self._loss.is_binary:
            _, negatives, positives = self.distribution()
            first = np.zeros(1, int)
            found["auc"] = auc(negatives, positives, first) if len(negatives) else first * np.nan
        return {name: defined(found[name][0]) for name in self._loss.metric_titles}

    def distribution(self) -> tuple[Array, Array, Array]:
        """The probabilities that occur, rising, and the weight of each label at them."""
        weights = self._histogram.reshape(-1, 2)
        bins = np.flatnonzero(weights[:, 0] + weights[:, 1])
        logits = (bins + 0.5) / self._bins_per_logit - MAX_LOGIT
        return probabilities(logits), weights[bins, 0], weights[bins, 1]

    def to_saved(self) -> dict[str, Array]:
        return {"rows": np.array(self.rows), "sums": self._sums, "histogram": self._histogram}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.rows = int(saved["rows"])
        self._sums[:] = saved["sums"]
        self._histogram[:] = saved["histogram"]


@kernel
def _count_in_bins(
    logits: Array, labels: Array, weights: Array, per_logit: float, histogram: Array
) -> None:
    """Each bin is the weight of its negatives, and then that of its positives."""
    for row in range(len(logits)):
        prefetch(histogram, 2 * _bin_of(logits[min(row + _AHEAD, len(logits) - 1)], per_logit))
        place = _bin_of(logits[row], per_logit)
        histogram[2 * place] += weights[row] * (1 - labels[row])
        histogram[2 * place + 1] += weights[row] * labels[row]


@inline
def _bin_of(logit: float, per_logit: float) -> int:
    above_least = logit + MAX_LOGIT
    return int(min(above_least, 2 * MAX_LOGIT) * per_logit) if above_least > 0 else 0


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


def mean_of(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) / len(known) if known else None
