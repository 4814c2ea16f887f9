"""A trained recommender, and the lists that it gives."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from manyhot.arrays import Array
from manyhot.errors import InputError
from manyhot.recommending.candidates import CANDIDATES, Room, Rules, find_candidates, find_sources
from manyhot.recommending.histories import Histories, Positives, blocks_of
from manyhot.recommending.names import UNKNOWN
from manyhot.recommending.ranker import Ranker
from manyhot.recommending.state import RecommenderState
from manyhot.recommending.tables import Tables
from manyhot.threads import map_in_order

Result = TypeVar("Result")
# Items as a caller has them: text, or values such as integers.
Items = Iterable[Any]

MOST_LISTED, MOST_SOURCES = 10_000, 20
HISTORIES_AT_ONCE = 64
_LEAST_POPULARITY = np.float32(1e-30)


@dataclass(frozen=True)
class Asked:
    """Lists of `k` items, with up to `explain` sources of each."""

    k: int
    rules: Rules
    explain: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.k <= MOST_LISTED:
            raise InputError(f"a list holds from 1 to {MOST_LISTED:,} items, not {self.k}")
        if not 0 <= self.explain <= MOST_SOURCES:
            raise InputError(f"an item has up to {MOST_SOURCES} sources, not {self.explain}")


class Lists(NamedTuple):
    """A row for each history, best first. Where items or their sources run out, UNKNOWN follows."""

    items: Array
    scores: Array
    sources: Array


class Listed(NamedTuple):
    """One list, as the log spelled it."""

    items: list[str]
    scores: Array
    sources: list[list[str]]


def best_of(items: Array, scores: Array, k: int) -> tuple[Array, Array]:
    """The first `k` of each row, by score."""
    order = np.argsort(-scores, axis=1)[:, :k]
    rows = np.arange(len(order))[:, None]
    best = scores[rows, order]
    return np.where(best > -np.inf, items[rows, order].astype(np.int64), UNKNOWN), best


@dataclass(frozen=True)
class RecommenderModel:
    """A trained recommender. It never changes, and any thread may ask it.

    Attributes:
        digest: its version, if it was read from a folder.
    """

    state: RecommenderState
    positives: Positives
    tables: Tables
    ranker: Ranker
    digest: str | None = None
    _rooms: threading.local = field(default_factory=threading.local, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecommenderModel, (self.state, self.positives, self.tables, self.ranker, self.digest)

    def rules(
        self,
        repeats: bool | None = None,
        among: Items | None = None,
        without: Items | None = None,
    ) -> Rules:
        """Which items a list may hold. Items that it does not know are passed over."""
        allowed, barred = self._known(among), self._known(without)
        may_repeat = self.state.repeats if repeats is None else bool(repeats)
        return Rules(may_repeat, among is not None, allowed, barred)

    def recommend(self, user: Any, history: Items | None, asked: Asked) -> Listed:
        """One user's list. `history` goes on from their own."""
        histories = Histories.of_one(self._known(history))
        if user is not None:
            own = self.positives.histories.take(self.positives.users.find_values([user]))
            histories = own.followed_by(histories) if len(histories.items) else own
        items, scores, sources = (rows[0] for rows in self.lists(histories, asked))
        length, spelled = np.count_nonzero(items != UNKNOWN), self.positives.items.spelled
        explained = []
        if asked.explain:
            explained = [spelled(own[own != UNKNOWN]) for own in sources[:length]]
        return Listed(spelled(items[:length]), scores[:length], explained)

    def similar(self, item: Any, asked: Asked) -> Listed:
        """The items that share the most users with it. An unknown item has none."""
        known = self._known([item])
        if not len(known):
            return Listed([], np.empty(0, np.float32), [])
        others, nearness = self.tables.together.of(int(known[0]))
        scores = nearness * self.tables.boosts[others]
        order = np.lexsort((others, -scores))
        order = order[_are_allowed(others[order], asked.rules)][: asked.k]
        return Listed(self.positives.items.spelled(others[order]), scores[order], [])

    def lists(self, histories: Histories, asked: Asked) -> Lists:
        """A list for each history. An empty one gets what is popular now."""
        if not hasattr(self._rooms, "room"):
            self._rooms.room = Room.of(self.tables, has_clock=self.state.columns.has_clock)
        room, k, rules, explain = self._rooms.room, asked.k, asked.rules, asked.explain
        found = find_candidates(self.tables, histories, rules, k, room)
        items, scores = best_of(found.items, self.ranker.scores(found), k)
        if not histories.lengths.all():
            is_empty = histories.lengths == 0
            popular = self._popular(items.shape[1], rules)
            shares = np.maximum(self.tables.popularity[popular], _LEAST_POPULARITY)
            items[is_empty, : len(popular)] = popular
            scores[is_empty, : len(popular)] = np.log(shares)
        if not explain:
            return Lists(items, scores, np.empty((*items.shape, 0), np.int64))
        listed = np.maximum(items, 0).astype(np.uint32)
        sources, strengths = find_sources(self.tables, histories, listed, explain, room)
        return Lists(items, scores, np.where(strengths > 0, sources.astype(np.int64), UNKNOWN))

    def map_lists(
        self,
        work: Callable[[slice, Lists], Result],
        histories: Histories,
        asked: Asked,
        threads: int,
    ) -> Iterator[Result]:
        """`work` on the lists of each block of many histories, on threads and in order."""
        at_once = max(HISTORIES_AT_ONCE * CANDIDATES // max(asked.k, CANDIDATES), 1)

        def list_block(block: slice) -> Result:
            own = histories.take(np.arange(block.start, block.stop))
            return work(block, self.lists(own, asked))

        return map_in_order(list_block, blocks_of(len(histories), at_once), threads)

    def _known(self, items: Items | None) -> Array:
        if isinstance(items, str | bytes | int | float | np.generic):
            raise InputError(f"items come in a list, as in [{items!r}]")
        if hasattr(items, "columns"):
            raise InputError("items come in a list, or as one column of a table")
        numbers = self.positives.items.find_values(() if items is None else items)
        known: Array = numbers[numbers != UNKNOWN].astype(np.uint32)
        return known

    def _popular(self, k: int, rules: Rules) -> Array:
        items = self.tables.popular[: k + len(rules.without)]
        if rules.is_limited:
            items = np.unique(rules.among)
            items = items[np.argsort(-self.tables.popularity[items], kind="stable")]
        popular: Array = items[_are_allowed(items, rules)][:k]
        return popular


def _are_allowed(items: Array, rules: Rules) -> Array:
    is_allowed = ~np.isin(items, rules.without)
    return is_allowed & np.isin(items, rules.among) if rules.is_limited else is_allowed
