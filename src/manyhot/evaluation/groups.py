"""Metrics within groups of rows."""

from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.models.losses.logistic import MAX_LOGIT
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import auc, metrics_from_sums, weighted_terms

# The first columns of the sums. The loss's `weighted_terms` follow.
_ROWS, _POSITIVES, _TERMS = range(3)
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


class GroupSums:
    """`width` sums for each distinct pair of group and logit."""

    def __init__(self, width: int) -> None:
        self._pieces = [(np.empty(0, np.int64), np.empty(0), np.empty((0, width)))]
        self._pending = 0

    def add(self, ids: Array, logits: Array, terms: Array) -> None:
        self._pieces.append((ids, logits, terms))
        self._pending += len(ids)
        if self._pending > max(_PENDING_ROWS, len(self._pieces[0][0])):
            self.merged()

    def merged(self) -> tuple[Array, Array, Array]:
        """The IDs, logits and sums, in order of ID and then of logit."""
        if not self._pending:
            return self._pieces[0]
        ids, logits, sums = map(np.concatenate, zip(*self._pieces, strict=True))
        self._pieces.clear()
        order = np.lexsort((logits, ids))
        ids, logits, sums = ids[order], logits[order], sums[order]
        sizes = np.diff(run_starts(ids), append=len(ids))
        crowded = np.repeat(sizes > _EXACT_LOGITS, sizes)
        logits[crowded] = np.round(logits[crowded] * _STEPS_PER_LOGIT) / _STEPS_PER_LOGIT
        starts = np.union1d(run_starts(ids), run_starts(logits))
        self._pieces = [(ids[starts], logits[starts], np.add.reduceat(sums, starts))]
        self._pending = 0
        return self._pieces[0]


class GroupMetrics:
    """A loss's metrics for each group."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._sums = GroupSums(_TERMS + 1 + len(loss.terms))

    def add(self, ids: Array, outputs: Array, labels: Array, weights: Array) -> None:
        # Only an AUC needs the outputs kept apart.
        logits = np.zeros(len(ids))
        if self._loss.is_binary:
            logits = np.clip(outputs, -MAX_LOGIT, MAX_LOGIT)
        terms = weighted_terms(self._loss, outputs, labels, weights)
        sums = np.column_stack([np.ones(len(ids)), weights * labels, *terms])
        self._sums.add(ids, logits, sums)

    def result(self) -> PerGroup:
        ids, _, sums = self._sums.merged()
        starts = run_starts(ids)
        totals = np.add.reduceat(sums, starts).T
        found = metrics_from_sums(self._loss, totals[_TERMS:])
        if self._loss.is_binary:
            positives = sums[:, _POSITIVES]
            found["auc"] = auc(sums[:, _TERMS] - positives, positives, starts)
        metrics = {name: found[name] for name in self._loss.metric_titles}
        return PerGroup(ids[starts], totals[_ROWS].astype(np.int64), totals[_TERMS], metrics)


def mean_auc(groups: PerGroup) -> tuple[float | None, int]:
    """The mean AUC of the groups that have both labels, by their weight, and their number."""
    both = ~np.isnan(groups.metrics["auc"])
    if not both.any():
        return None, 0
    return float(np.average(groups.metrics["auc"][both], 0, groups.weights[both])), int(both.sum())


def run_starts(values: Array) -> Array:
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
