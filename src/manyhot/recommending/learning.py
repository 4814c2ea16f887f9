"""Learn a model's tables and its network from its histories."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.recommending.candidates import Candidates, Room, Rules, find_candidates
from manyhot.recommending.histories import Histories, Positives, blocks_of
from manyhot.recommending.metrics import hits_of, judge, popular_lists
from manyhot.recommending.model import HISTORIES_AT_ONCE, best_of
from manyhot.recommending.options import USUAL_LENGTH
from manyhot.recommending.ranker import Examples, Ranker, fit_ranker
from manyhot.recommending.tables import Tables, Trends, build_tables, counted
from manyhot.threads import map_in_order

_MOST_HELD_USERS = 11_000
# One in so many of them is not learned from, and gives the summary's figures.
_JUDGED_ONE_IN, _LEAST_JUDGED, _MOST_JUDGED = 5, 20, 1000
_HELD_SHARE = 0.2
# With fewer users who come back, as where each is one order, the clock cannot hold rows out.
_LEAST_RETURNING_SHARE = 0.1
# A user's own items may return if more than this share of the held-out items are such.
_LEAST_REPEATED_SHARE = 0.02


@dataclass(frozen=True)
class HeldOutUsers:
    """The rows that stand for some users' futures.

    Attributes:
        pasts, answers: of the chosen users, in order of `times`.
        times: when each one's answers begin.
    """

    how: str
    pasts: Histories
    answers: Histories
    times: Array

    @property
    def repeated_share(self) -> float:
        """The share of answers that a user had before. Users count alike, so no crawler decides."""
        is_repeat = self.pasts.holds(self.answers.pair_keys())
        shares = is_repeat / self.answers.lengths[self.answers.owners()]
        return float(shares.sum() / max(len(self.answers), 1))


@dataclass(frozen=True)
class Learned:
    """What a training finds. `held_out` is None where too few users have several rows."""

    tables: Tables
    ranker: Ranker
    repeats: bool
    repeated_share: float
    held_out: dict[str, Any] | None


class _Described(NamedTuple):
    """The held-out users, in blocks. Those who are judged have their examples apart."""

    examples: list[Examples]
    judged_examples: list[Examples]
    judged_candidates: list[Candidates]
    judged_users: Array


def learn(
    positives: Positives,
    *,
    has_clock: bool,
    repeats: bool | None,
    seed: int,
    threads: int,
    on_stage: Callable[[str], None],
) -> Learned:
    """Train the network on tables that lack its answers, and then build the tables of all rows."""
    size, random = len(positives.items), np.random.default_rng(seed)
    build = partial(build_tables, size=size, has_clock=has_clock, seed=seed, threads=threads)
    rest, held = hold_out(positives.histories, has_clock, random)
    repeated_share = held.repeated_share
    if repeats is None:
        repeats = repeated_share > _LEAST_REPEATED_SHARE
    on_stage("Finding neighbours")
    tables, subspace = build(rest, earlier=None)
    trends = Trends(counted(rest), size) if has_clock else None
    on_stage("Learning to rank")
    judged_count = min(len(held.times) // _JUDGED_ONE_IN, _MOST_JUDGED)
    if judged_count < _LEAST_JUDGED:
        judged_count = 0
    is_judged = random.permutation(len(held.times)) < judged_count
    described = _describe(tables, trends, held, is_judged, repeats, random, threads)
    del tables, trends, rest
    with ThreadPoolExecutor(1) as pool:
        ranking = pool.submit(_fit_and_judge, described, held, size, repeats, seed)
        if threads == 1:
            ranking.result()
        tables, _ = build(positives.histories, earlier=subspace)
        ranker, held_out = ranking.result()
    return Learned(tables, ranker, repeats, repeated_share, held_out)


def hold_out(
    histories: Histories, has_clock: bool, random: np.random.Generator
) -> tuple[Histories, HeldOutUsers]:
    """Some users' last baskets or, without a clock, a random part of their rows.

    The first result is all the histories without those rows.
    """
    first_times = histories.times[histories.starts[:-1]]
    last_times = histories.times[histories.starts[1:] - 1]
    has_two_rows, returns = histories.lengths > 1, first_times < last_times
    by_time = has_clock and returns.sum() > _LEAST_RETURNING_SHARE * has_two_rows.sum()
    users = random.permutation(np.flatnonzero(returns if by_time else has_two_rows))
    users = users[:_MOST_HELD_USERS]
    if has_clock:
        users = users[np.argsort(last_times[users], kind="stable")]
    chosen = histories.take(users)
    owners = chosen.owners()
    places = np.arange(len(owners)) - chosen.starts[owners]
    if by_time:
        is_held = chosen.times == last_times[users][owners]
    else:
        is_held = np.empty(len(owners), bool)
        shuffled = np.argsort(owners + random.random(len(owners)) / 2)
        is_held[shuffled] = places < _HELD_SHARE * chosen.lengths[owners]
    is_kept = np.ones(len(histories.items), bool)
    is_kept[histories.starts[users][owners] + places] = ~is_held
    return histories.where(is_kept), HeldOutUsers(
        how="time" if by_time else "random",
        pasts=chosen.where(~is_held),
        answers=chosen.where(is_held).distinct(),
        times=last_times[users],
    )


def _describe(
    tables: Tables,
    trends: Trends | None,
    held: HeldOutUsers,
    is_judged: Array,
    repeats: bool,
    random: np.random.Generator,
    threads: int,
) -> _Described:
    own = threading.local()

    def find(users: Array) -> tuple[Candidates, Array]:
        if not hasattr(own, "room"):
            own.room = Room.of(tables, has_clock=trends is not None)
        found = find_candidates(tables, held.pasts.take(users), Rules(repeats), 0, own.room)
        answers = held.answers.take(users)
        # A user with many answers counts more, but not in proportion.
        weights = (answers.lengths**-0.5).astype(np.float32)
        hits = hits_of(found.items, answers) & (found.priors > -np.inf)
        return found, hits * weights[:, None]

    everyone = np.arange(len(held.times))
    blocks = [everyone[x] for x in blocks_of(len(everyone), HISTORIES_AT_ONCE)] or [everyone]
    described = _Described([], [], [], np.flatnonzero(is_judged))
    for users, (found, targets) in zip(blocks, map_in_order(find, blocks, threads), strict=True):
        if trends is not None:
            trends.write(held.times[users], found.items, found.inputs)
        marked = is_judged[users]
        judged = Candidates(*(array[marked] for array in found))
        described.examples.append(Examples.sample(found, targets * ~marked[:, None], random))
        described.judged_examples.append(Examples.sample(judged, targets[marked], random))
        described.judged_candidates.append(judged)
    return described


def _fit_and_judge(
    described: _Described, held: HeldOutUsers, size: int, repeats: bool, seed: int
) -> tuple[Ranker, dict[str, Any] | None]:
    ranker, users = fit_ranker(described.examples, seed), described.judged_users
    if not len(users):
        return ranker, None
    best = (best_of(x.items, ranker.scores(x), USUAL_LENGTH) for x in described.judged_candidates)
    lists, answers = np.concatenate([items for items, _ in best]), held.answers.take(users)
    popular = popular_lists(held.pasts.take(users), lists.shape[1], size, repeats=repeats)
    figures = {"users": len(users), "hold_out": held.how, "at": USUAL_LENGTH}
    figures |= judge(lists, answers, USUAL_LENGTH, size)
    figures["popularity"] = judge(popular, answers, USUAL_LENGTH, size)
    if len(users) < _MOST_JUDGED:  # Users are scarce, so none is left out in the end.
        ranker = fit_ranker(described.examples + described.judged_examples, seed)
    return ranker, figures
