"""Recommender, with scikit-learn's conventions."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from manyhot.arrays import Array
from manyhot.data.frame_columns import arrow_fields, columns_of
from manyhot.data.frames import Frame
from manyhot.data.selection import Selection, find_columns
from manyhot.errors import InputError
from manyhot.estimators.base import FolderEstimator
from manyhot.options import as_names, in_keywords
from manyhot.progress import ignore_progress
from manyhot.recommending import saved
from manyhot.recommending.model import Asked, Items, RecommenderModel
from manyhot.recommending.options import Choices
from manyhot.recommending.run import Earlier, fit
from manyhot.training.options import TrainOptions


@dataclass(eq=False, repr=False)
class Recommender(FolderEstimator):
    """Recommends items from a table of who chose what. Asking is safe from many threads.

    `user` and `item` name its columns. The other parameters are the options of `manyhot train`
    with those names, and None takes their default.
    """

    user: str = "user"
    item: str = "item"
    _: KW_ONLY
    time: str | None = None
    repeats: bool | None = None
    forget_after: int | None = None
    ignore: Sequence[str] | str = ()
    seed: int | None = None
    threads: int | None = None

    def fit(self, X: Any, y: None = None) -> Self:
        """Every row of `X` is a positive."""
        self._fit(X, y, None)
        self.__dict__.pop("_loaded_from", None)
        return self

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Add rows. The model is learned again from all that it holds, so add many at once."""
        with self._lock.writing():
            if not self.__sklearn_is_fitted__():
                return self.fit(X, y)
            self._fit(X, y, Earlier(self._model.state, self._model.positives, self._model.digest))
        return self

    def recommend(
        self,
        user: Any = None,
        history: Items | None = None,
        k: int = 10,
        *,
        among: Items | None = None,
        without: Items | None = None,
        repeats: bool | None = None,
        explain: int = 0,
    ) -> tuple[Any, ...]:
        """Up to `k` items and their scores, best first. `history` goes on from the user's own.

        With `explain`, a third result has, for each item, so many of the history's that led to it.
        """
        model = self._fitted()
        rules = model.rules(repeats, among, without)
        items, scores, sources = model.recommend(user, history, Asked(k, rules, int(explain)))
        if explain:
            return self._typed(items), scores, [*map(self._typed, sources)]
        return self._typed(items), scores

    def similar(
        self,
        item: Any,
        k: int = 10,
        *,
        among: Items | None = None,
        without: Items | None = None,
    ) -> tuple[list[Any], Array]:
        """Up to `k` items that share the most users with this one, and their scores."""
        model = self._fitted()
        rules = model.rules(None, among, without)
        items, scores, _ = model.similar(item, Asked(k, rules))
        return self._typed(items), scores

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    @classmethod
    def _opened(cls, path: Path) -> Self:
        model = saved.load(path)
        state, columns = model.state, model.state.columns
        estimator = cls(columns.user, columns.item, time=columns.clock_name, **state.choices)
        estimator._model = model
        return estimator

    def _saver(self) -> Callable[..., object]:
        return partial(saved.save, self._model)

    def _fit(self, X: Any, y: None, earlier: Earlier | None) -> None:
        if y is not None:
            raise InputError("a Recommender takes no y; for rows with labels, use mh.Classifier")
        user, item = str(self.user), str(self.item)
        given = self._plain_values(["time", "repeats", "forget_after", "seed"])
        choices = Choices(item=item, user=user, ignore=as_names(self.ignore), **given)
        try:
            TrainOptions(forget_after=self.forget_after)  # It checks the range.
            has_integers = _holds_integers(X, item)
            frame = Frame(X, self.threads, type(self).__name__)
            model, self.summary_ = fit(frame, choices, earlier, ignore_progress)
        except InputError as error:
            error.args = (in_keywords(str(error), TrainOptions),)
            raise
        if earlier is None and has_integers:
            columns = replace(model.state.columns, integer_items=True)
            model = replace(model, state=replace(model.state, columns=columns))
        self._model: RecommenderModel = model

    def _fitted(self) -> RecommenderModel:
        self._check_fitted()
        return self._model

    def _typed(self, items: list[str]) -> list[Any]:
        """Items that came as integers go back as integers."""
        if not self._model.state.columns.integer_items:
            return items
        return [
            int(x) if x.removeprefix("-").isdecimal() and str(int(x)) == x else x for x in items
        ]


def _holds_integers(table: Any, name: str) -> bool:
    """Whether a column's values are integers, though it may have gaps, categories or baskets."""
    names, columns = columns_of(table)
    column = columns[find_columns([name], names or [], "X")[name]]
    field, _ = next(arrow_fields(name, column, Selection(name, None)))
    kind = field.type
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return bool(pa.types.is_integer(kind))
