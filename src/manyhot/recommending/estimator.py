"""Recommender, with scikit-learn's conventions."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from manyhot.arrays import Array
from manyhot.checkpoint.locks import claimed
from manyhot.checkpoint.store import read_checkpoint
from manyhot.data.frame_columns import columns_of
from manyhot.data.frames import Frame
from manyhot.data.selection import find_columns
from manyhot.errors import CheckpointError, InputError
from manyhot.options import as_names, in_keywords
from manyhot.progress import ignore_progress
from manyhot.recommending import saved
from manyhot.recommending.folders import holds_recommender
from manyhot.recommending.model import Asked, Items, RecommenderModel
from manyhot.recommending.options import Choices
from manyhot.recommending.run import Earlier, fit
from manyhot.training.options import TrainOptions


@dataclass(eq=False, repr=False)
class Recommender(BaseEstimator):  # type: ignore[misc]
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
        self._source: tuple[Path, str] | None = None
        return self

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Add rows. The model is learned again from all that it holds, so add many at once."""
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
        items, scores, sources = model.recommend(user, history, Asked(k, rules, explain))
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

    def save(self, directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the folder that `manyhot train --recommend` would."""
        model, path = self._fitted(), Path(directory)
        source = self._source[0] if self._source and holds_recommender(self._source[0]) else None
        with claimed(path):
            goes_back = source is not None and path.samefile(source)
            # Saving over it would lose what another run has added.
            if goes_back and self._source != (source, _version_in(path)):
                raise CheckpointError(
                    f"{path} has been replaced since it was loaded; load it again"
                )
            saved.save(model, path, overwrite=overwrite, source=source)
            if goes_back:
                self._source = path.absolute(), _version_in(path)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """Open what `save`, `manyhot train --recommend` or `manyhot export` wrote."""
        model = saved.load(Path(directory))
        state, columns = model.state, model.state.columns
        estimator = cls(columns.user, columns.item, time=columns.describe()["time"] or "none")
        estimator.set_params(
            repeats=state.given_repeats, forget_after=state.forget_after, seed=state.seed
        )
        estimator._model = model
        estimator._source = Path(directory).absolute(), str(model.digest)
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _fit(self, X: Any, y: None, earlier: Earlier | None) -> None:
        if y is not None:
            raise InputError("a Recommender takes no y; for rows with labels, use mh.Classifier")
        try:
            choices = self._choices()
            names, columns = columns_of(X)
            place = find_columns([self.item, self.user], names or [], "X")[self.item]
            frame = Frame(X, self.threads, type(self).__name__)
            model, self.summary_ = fit(frame, choices, earlier, ignore_progress)
        except InputError as error:
            error.args = (in_keywords(str(error), TrainOptions),)
            raise
        if earlier is None and np.asarray(columns[place]).dtype.kind in "iu":
            typed = replace(model.state.columns, integer_items=True)
            model = replace(model, state=replace(model.state, columns=typed))
        self._model: RecommenderModel = model

    def _choices(self) -> Choices:
        # A search over parameters passes NumPy's numbers.
        plain = {n: x.item() if isinstance(x, np.generic) else x for n, x in vars(self).items()}
        TrainOptions(forget_after=self.forget_after)
        given = {name: plain[name] for name in ("time", "repeats", "forget_after", "seed")}
        return Choices(item=self.item, user=self.user, ignore=as_names(self.ignore), **given)

    def _fitted(self) -> RecommenderModel:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this Recommender has no model yet; call fit or load")
        return self._model

    def _typed(self, items: list[str]) -> list[Any]:
        """Items that came as integers go back as integers."""
        if not self._model.state.columns.integer_items:
            return items
        return [
            int(x) if x.removeprefix("-").isdecimal() and str(int(x)) == x else x for x in items
        ]


def _version_in(directory: Path) -> str:
    with read_checkpoint(directory) as checkpoint:
        return checkpoint.digest
