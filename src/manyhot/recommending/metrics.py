"""Judge lists by what their users went on to choose."""

from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.recommending.histories import Histories
from manyhot.recommending.names import UNKNOWN


def hits_of(lists: Array, answers: Histories) -> Array:
    """Whether each entry of each list is among its user's answers."""
    return answers.holds(np.arange(len(lists))[:, None] << 32 | lists)


def by_user(lists: Array, answers: Histories, at: int) -> tuple[Array, Array]:
    """Each list's recall and NDCG. A list may end in UNKNOWN, and no answers hold an item twice."""
    hits = hits_of(lists, answers)
    gains = 1 / np.log2(np.arange(at) + 2)
    best = gains.cumsum()[np.minimum(answers.lengths, at) - 1]
    return hits.sum(1) / answers.lengths, (hits * gains[: lists.shape[1]]).sum(1) / best


def judge(lists: Array, answers: Histories, at: int, items: int) -> dict[str, Any]:
    """The mean recall and NDCG, and as coverage the share of all `items` that some list holds."""
    recall, ndcg = by_user(lists, answers, at)
    listed = int(np.count_nonzero(np.bincount(lists[lists != UNKNOWN])))
    return {"recall": float(recall.mean()), "ndcg": float(ndcg.mean()), "coverage": listed / items}


def popular_lists(histories: Histories, k: int, items: int, *, repeats: bool) -> Array:
    """For each history, the `k` items with the most users. Those have the lowest numbers."""
    lists = np.tile(np.arange(k), (len(histories), 1))
    if not repeats:
        own = histories.distinct()
        # Less its place in the history, an item tells how many lower numbers are free.
        free = np.sort(own.pair_keys()) - (np.arange(len(own.items)) - own.starts[own.owners()])
        asked = np.arange(len(own))[:, None] << 32 | lists
        lists += free.searchsorted(asked, "right") - own.starts[:-1, None]
    return np.where(lists < items, lists, UNKNOWN)
