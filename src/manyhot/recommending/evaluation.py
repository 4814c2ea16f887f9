"""Measure a recommender on later rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.progress import OnProgress
from manyhot.recommending.histories import Histories, Rows
from manyhot.recommending.metrics import by_user, judge, popular_lists
from manyhot.recommending.model import Asked, RecommenderModel
from manyhot.recommending.names import UNKNOWN
from manyhot.recommending.reading import read_rows

_ERRORS_IN_INTERVAL = 1.96  # on each side, for 95%


class _Trial(NamedTuple):
    """For each user of the later rows."""

    histories: Histories
    lists: Array
    answers: Histories


def evaluate(
    model: RecommenderModel,
    log: Log,
    at: int,
    against: RecommenderModel | None,
    on_progress: OnProgress,
) -> dict[str, Any]:
    """Each user gets one list, from what the model knows of them. New items count as misses."""
    rows, skipped = read_rows(
        log, replace(model.state.columns, clock=None), Rows.empty(), on_progress
    )
    histories, lists, answers = _trial(model, rows, at, log.threads)
    size = len(model.positives.items)
    popular = popular_lists(histories, lists.shape[1], size, repeats=model.state.repeats)
    result = {
        "rows": len(rows),
        "skipped_rows": skipped,
        "users": len(histories),
        "new_users": int(np.count_nonzero(histories.lengths == 0)),
        "new_item_share": float(np.mean(answers.items >= size)),
        "at": at,
        **judge(lists, answers, at, size),
        "popularity": judge(popular, answers, at, size),
    }
    if against is None:
        return result
    other = _trial(against, rows, at, log.threads)
    gains = by_user(lists, answers, at)[1] - by_user(other.lists, other.answers, at)[1]
    difference, interval = float(gains.mean()), None
    if len(gains) > 1:
        margin = _ERRORS_IN_INTERVAL * float(gains.std(ddof=1)) / len(gains) ** 0.5
        interval = [difference - margin, difference + margin]
    theirs = judge(other.lists, other.answers, at, len(against.positives.items))
    theirs |= {"difference": difference, "interval": interval}
    return result | {
        "against": theirs | {"clearly_worse": interval is not None and interval[1] < 0}
    }


def _trial(model: RecommenderModel, rows: Rows, at: int, threads: int) -> _Trial:
    positives = model.positives
    if not len(positives.users):
        raise InputError("an export without histories knows no user; name the model it came from")
    histories = positives.histories.take(positives.users.find(rows.user_names.ids))
    blocks = model.map_lists(lambda _, x: x.items, histories, Asked(at, model.rules()), threads)
    numbers = positives.items.find(rows.item_names.ids)
    numbers = np.where(numbers == UNKNOWN, len(positives.items) + np.arange(len(numbers)), numbers)
    return _Trial(histories, np.concatenate([*blocks]), rows.histories(numbers).distinct())
