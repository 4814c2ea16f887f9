"""How well a model orders the rows within each group."""

import math

import numpy as np

from manyhot.arrays import Array
from manyhot.errors import InputError
from manyhot.evaluation.groups import run_starts
from manyhot.kernels.compiler.jit import inline, kernel


class Ranking:
    """NDCG and MRR over the first `at` rows of each group. A row's gain is its label.

    Rows with equal outputs count as in the mean of all their orders.
    """

    def __init__(self, at: int) -> None:
        self._at = at
        self._pieces: list[tuple[Array, Array, Array]] = []

    def add(self, ids: Array, outputs: Array, labels: Array, weights: Array) -> None:
        kept = weights > 0
        if (labels[kept] < 0).any():
            raise InputError(f"--at takes labels as gains, but one is {labels[kept].min():g}")
        self._pieces.append((ids[kept], outputs[kept], labels[kept]))

    def summary(self) -> dict[str, float | int | None]:
        """The means over the groups that have a positive, and how many those are."""
        ids, outputs, gains = map(np.concatenate, zip(*self._pieces, strict=True))
        order = np.lexsort((-outputs, ids))
        best_gains = gains[np.lexsort((-gains, ids))]
        edges = np.append(run_starts(ids[order]), len(ids))
        at = min(self._at, len(ids))
        groups, ndcg, mrr = _sum_over_groups(edges, outputs[order], gains[order], best_gains, at)
        return {
            "ndcg": ndcg / groups if groups else None,
            "mrr": mrr / groups if groups else None,
            "ranked_groups": groups,
        }


@kernel
def _sum_over_groups(
    edges: Array, outputs: Array, gains: Array, best_gains: Array, at: int
) -> tuple[int, float, float]:
    groups, ndcg, mrr = 0, 0.0, 0.0
    for group in range(len(edges) - 1):
        first, end = edges[group], edges[group + 1]
        best = 0.0
        for rank in range(min(end - first, at)):
            best += best_gains[first + rank] / math.log2(rank + 2)
        if best > 0:
            gain, reciprocal_rank = _judge(outputs[first:end], gains[first:end], at)
            groups += 1
            ndcg += gain / best
            mrr += reciprocal_rank
    return groups, ndcg, mrr


@inline
def _judge(outputs: Array, gains: Array, at: int) -> tuple[float, float]:
    """The expected discounted gain and reciprocal rank of one group, whose outputs fall."""
    discounted, reciprocal_rank = 0.0, 0.0
    none_so_far = 1.0  # the chance that no positive has come yet
    first = 0
    while first < min(len(outputs), at):
        end, tied_gain, positives = first, 0.0, 0
        while end == first or (end < len(outputs) and outputs[end] == outputs[first]):
            tied_gain += gains[end]
            positives += gains[end] > 0
            end += 1
        for rank in range(first, min(end, at)):
            discounted += tied_gain / (end - first) / math.log2(rank + 2)
            is_first_positive = none_so_far * min(positives / (end - rank), 1.0)
            reciprocal_rank += is_first_positive / (rank + 1)
            none_so_far -= is_first_positive
        first = end
    return discounted, reciprocal_rank
