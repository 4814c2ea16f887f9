"""Measure a recommender on later rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation.difference import TAIL, Difference
from manyhot.evaluation.gate import comparison_faults, learned_files
from manyhot.evaluation.options import EvalOptions
from manyhot.progress import OnProgress
from manyhot.recommending import saved
from manyhot.recommending.histories import Histories, Interactions
from manyhot.recommending.metrics import by_user, judge, popular_lists
from manyhot.recommending.model import Asked, RecommenderModel
from manyhot.recommending.names import UNKNOWN
from manyhot.recommending.options import USUAL_LENGTH
from manyhot.recommending.reading import read_rows


class _Trial(NamedTuple):
    """What a model knew of each user of the later rows, what it listed, and what they chose."""

    histories: Histories
    lists: Array
    answers: Histories


def evaluate_lists(
    directory: Path, log: Log, options: EvalOptions, on_progress: OnProgress
) -> dict[str, Any]:
    """The figures of the recommender in `directory`, as `manyhot eval --json` prints them.

    Each user gets one list, from what the model knows of them. New items count as misses.
    """
    if options.group or options.by or options.chance:
        raise InputError("a recommender takes none of --group, --by, --chance and --value")
    model, at = saved.load(directory), options.at or USUAL_LENGTH
    already_learned = learned_files(model.state.provenance, directory, log)
    columns = replace(model.state.columns, clock=None)
    rows, skipped = read_rows(log, columns, Interactions.empty(), on_progress)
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
        "already_learned": already_learned,
    }
    if options.against is None:
        return result
    other = saved.load(options.against)
    learned_files(other.state.provenance, options.against, log)
    theirs = _trial(other, rows, at, log.threads)
    gains = by_user(lists, answers, at)[1] - by_user(theirs.lists, theirs.answers, at)[1]
    difference = Difference()
    difference.add(None, gains, np.ones(len(gains)))
    result["against"] = judge(theirs.lists, theirs.answers, at, len(other.positives.items))
    result["against"] |= difference.summary(TAIL, is_higher_better=True)
    if options.fail_if_worse:
        result["failures"] = [*comparison_faults(result)]
    return result


def _trial(model: RecommenderModel, rows: Interactions, at: int, threads: int) -> _Trial:
    positives = model.positives
    if not len(positives.users):
        raise InputError("an export without histories knows no user; name the model it came from")
    numbers = positives.items.find(rows.item_names.ids)
    numbers = np.where(numbers == UNKNOWN, len(positives.items) + np.arange(len(numbers)), numbers)
    answers = rows.histories(numbers).distinct()
    users = np.flatnonzero(answers.lengths)
    histories = positives.histories.take(positives.users.find(rows.user_names.ids[users]))
    blocks = model.map_lists(lambda _, x: x.items, histories, Asked(at, model.rules()), threads)
    return _Trial(histories, np.concatenate([*blocks]), answers.take(users))
