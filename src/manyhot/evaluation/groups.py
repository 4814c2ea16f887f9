"""Metrics within groups of rows."""

from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.models.metrics import MAX_LOGIT, probabilities, row_losses

_ROWS, _WEIGHT, _LABEL, _LOSS, _EXTRA = range(5)
_PENDING_ROWS = 1 << 20
# A group with more distinct logits than this has them rounded, which bounds its memory.
_EXACT_LOGITS, _STEPS_PER_LOGIT = 1 << 17, 4096


@dataclass(frozen=True)
class PerGroup:
    """One entry per group in each array. A metric is NaN where it is undefined."""

    ids: Array
    rows: Array
    weights: Array
    metrics: dict[str, Array]


class GroupMetrics:
    """Keeps sums for each distinct pair of group and logit."""

    def __init__(self, loss: str) -> None:
        self._loss = loss
        self._pieces = [(np.empty(0, np.int64), np.empty(0), np.empty((0, 5)))]
        self._pending = 0

    def add(self, ids: Array, outputs: Array, labels: Array, weights: Array) -> None:
        if self._loss == "squared":
            logits, extra = np.zeros(len(ids)), np.abs(outputs - labels)
        else:
            logits, extra = np.clip(outputs, -MAX_LOGIT, MAX_LOGIT), probabilities(outputs)
        terms = labels, row_losses(self._loss, outputs, labels), extra
        sums = np.stack([np.ones(len(ids)), weights, *(weights * term for term in terms)], 1)
        self._pieces.append((ids, logits, sums))
        self._pending += len(ids)
        if self._pending > max(_PENDING_ROWS, len(self._pieces[0][0])):
            self._merge()

    def result(self) -> PerGroup:
        ids, _, sums = self._merge()
        starts = _run_starts(ids)
        totals = np.add.reduceat(sums, starts)
        rows, weights, positives, losses, extra = totals.T
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._loss == "squared":
                metrics = {"rmse": np.sqrt(losses / weights), "mae": extra / weights}
            else:
                rate = np.minimum(positives / weights, 1)
                entropy = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)
                metrics = {
                    "log_loss": losses / weights,
                    "auc": _auc(sums, starts, totals),
                    "normalized_entropy": losses / weights / entropy,
                    "calibration": np.where(positives > 0, extra / positives, np.nan),
                }
        return PerGroup(ids[starts], rows.astype(np.int64), weights, metrics)

    def _merge(self) -> tuple[Array, Array, Array]:
        ids, logits, sums = map(np.concatenate, zip(*self._pieces, strict=True))
        self._pieces.clear()
        order = np.lexsort((logits, ids))
        ids, logits, sums = ids[order], logits[order], sums[order]
        sizes = np.diff(_run_starts(ids), append=len(ids))
        crowded = np.repeat(sizes > _EXACT_LOGITS, sizes)
        logits[crowded] = np.round(logits[crowded] * _STEPS_PER_LOGIT) / _STEPS_PER_LOGIT
        starts = np.union1d(_run_starts(ids), _run_starts(logits))
        self._pieces, self._pending = (
            [(ids[starts], logits[starts], np.add.reduceat(sums, starts))],
            0,
        )
        return self._pieces[0]


def mean_auc(groups: PerGroup) -> tuple[float | None, int]:
    """Weighted by rows over the groups that have both labels, and how many those are."""
    both = ~np.isnan(groups.metrics["auc"])
    if not both.any():
        return None, 0
    return float(np.average(groups.metrics["auc"][both], 0, groups.weights[both])), int(both.sum())


def _auc(sums: Array, starts: Array, totals: Array) -> Array:
    sizes = np.diff(starts, append=len(sums))
    positives, negatives = sums[:, _LABEL], sums[:, _WEIGHT] - sums[:, _LABEL]
    all_negatives = np.add.reduceat(negatives, starts)
    # As shares of the group's own, so that one running sum serves groups of any weight.
    shares = np.nan_to_num(negatives / np.repeat(all_negatives, sizes))
    before = np.cumsum(shares) - shares
    below = before - np.repeat(before[starts], sizes) + shares / 2
    auc = np.add.reduceat(positives * below, starts) / totals[:, _LABEL]
    return np.where(all_negatives > 0, auc, np.nan)


def _run_starts(values: Array) -> Array:
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
