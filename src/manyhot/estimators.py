"""Classifier and Regressor, with scikit-learn's conventions."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError

from manyhot.arrays import Array
from manyhot.checkpoint.manifest import read_manifest
from manyhot.data.features.declared import Declared
from manyhot.data.features.labels import Classes
from manyhot.data.frame_labels import as_labels, as_weights, distinct_labels, target_values
from manyhot.data.frames import Frame
from manyhot.errors import CheckpointError, InputError
from manyhot.kernels.cpu.serving import both_probabilities
from manyhot.models.metrics import MAX_LOGIT
from manyhot.models.model import Model, load_trained
from manyhot.serving.predictor import Predictor
from manyhot.training.fit import fit
from manyhot.training.options import Training

_SETTINGS = ("l1", "entry", "max_rows", "seed", "dim", "hashed_weights", "history", "item")
_SEARCHES = {"auto": True, "none": False}
_PLAN = ("shuffle", "model", "epochs", "hold_out", "refit", "negative_rate", "sampled_at", "device")


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """Each parameter is the option of `manyhot train` with that name; None takes its default."""

    _loss: ClassVar[str]
    _model: Model | None
    _predictor: Predictor
    _loaded_from: tuple[Path, Any]

    def __init__(
        self,
        model: str = "linear",
        *,
        ignore: Sequence[str] = (),
        roles: Mapping[str, str] | None = None,
        multi: Mapping[str, str] | None = None,
        cross: Sequence[Sequence[str] | str] | str | None = None,
        l1: float | None = None,
        entry: Any = None,
        max_rows: int | None = None,
        dim: int | None = None,
        hashed_weights: int | None = None,
        history: str | None = None,
        item: str | None = None,
        epochs: int | None = None,
        hold_out: str | None = None,
        refit: bool = True,
        shuffle: bool | None = None,
        negative_rate: float = 1.0,
        sampled_at: float = 1.0,
        seed: int | None = None,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.model, self.dim, self.hashed_weights = model, dim, hashed_weights
        self.ignore, self.roles, self.multi, self.cross = ignore, roles, multi, cross
        self.l1, self.entry, self.max_rows = l1, entry, max_rows
        self.history, self.item = history, item
        self.epochs, self.hold_out, self.refit, self.shuffle = epochs, hold_out, refit, shuffle
        self.negative_rate, self.sampled_at = negative_rate, sampled_at
        self.seed, self.threads, self.device = seed, threads, device

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, valid: tuple[Any, Any] | None = None
    ) -> Self:
        """`y` is the labels, or the name of their column in `X`. `valid` is another such pair."""
        return self._fit(X, y, sample_weight, valid=valid)

    def save(self, directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the folder that `manyhot train` would."""
        self._trained().save(Path(directory), overwrite=overwrite)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """Open what `save`, `manyhot train` or `manyhot export` wrote."""
        path = Path(directory)
        predictor = Predictor.load(path)
        if predictor.schema.loss != cls._loss:
            other = "Regressor" if cls._loss == "logistic" else "Classifier"
            raise CheckpointError(f"{path} has {predictor.schema.loss} loss; use mh.{other}.load")
        state, schema = predictor.state, predictor.schema
        settings = {name: state["learner"]["settings"][name] for name in _SETTINGS}
        estimator = cls(state["model"], **settings)
        estimator._adopt(None, predictor)
        estimator._loaded_from = path.absolute(), state
        estimator.n_features_in_ = len(schema.columns)
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.sparse = inputs.string = inputs.categorical = inputs.allow_nan = inputs.dict = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A predictor over a model's own tables is made again, not stored as a second copy."""
        state: dict[str, Any] = dict(super().__getstate__())
        if state.get("_model") is not None:
            del state["_predictor"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (model := state.get("_model")) is not None:
            self._predictor = Predictor(model.schema, model.scorer())

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        *,
        valid: tuple[Any, Any] | None = None,
        partial: bool = False,
        given_classes: Any = None,
    ) -> Self:
        start = self._trained() if partial and self.__sklearn_is_fitted__() else None
        frame = Frame(X, self.threads)
        values = target_values(frame, y)
        classes = start.schema.classes if start else self._classes(values, given_classes, partial)
        frame.labels, frame.weights = as_labels(values, classes), as_weights(frame, sample_weight)
        held_out = None
        if valid is not None:
            held_out = Frame(valid[0], self.threads)
            held_out.labels = as_labels(target_values(held_out, valid[1]), classes)

        given = [self.cross] if isinstance(self.cross, str) else self.cross or ()
        pairs = [x if isinstance(x, str) else tuple(x) for x in given]
        label = y if isinstance(y, str) else frame.free_name(getattr(y, "name", None))
        declared = Declared(
            None if start else label,
            ignore=[self.ignore] if isinstance(self.ignore, str) else self.ignore,
            roles=self.roles or {},
            multi=self.multi or {},
            crosses=[
                x.split(":") if isinstance(x, str) else x for x in pairs if x not in _SEARCHES
            ],
            loss=self._loss,
            classes=classes,
        )
        search = next((_SEARCHES[x] for x in pairs if x in _SEARCHES), None)
        plan = {name: getattr(self, name) for name in _PLAN}
        training = Training(
            declared, self._settings(), valid=held_out, auto_cross=search, partial=partial, **plan
        )
        model, self.summary_ = fit(frame, training, start=start)
        self._adopt(model, Predictor(model.schema, model.scorer()))
        if start is None:
            self.n_features_in_ = frame.width
            self.__dict__.pop("feature_names_in_", None)
            if frame.names is not None:
                self.feature_names_in_ = np.array(frame.names, object)
        return self

    def _settings(self) -> dict[str, Any]:
        """As plain values, since a search over parameters passes NumPy's."""
        given = {name: getattr(self, name) for name in _SETTINGS}
        given["entry"] = None if self.entry is None else str(self.entry)
        return {name: np.asarray(x).item() for name, x in given.items() if x is not None}

    def _classes(self, values: Array, given: Any, partial: bool) -> Classes | None:
        return None

    def _adopt(self, model: Model | None, predictor: Predictor) -> None:
        self._model, self._predictor = model, predictor

    def _trained(self) -> Model:
        """Serving needs no optimizer state, so a loaded model reads that only now."""
        self._check_fitted()
        if self._model is None:
            path, state = self._loaded_from
            model = load_trained(path, self.device)
            if read_manifest(path)["state"] != state:
                raise CheckpointError(
                    f"{path} has been replaced since it was loaded; load it again"
                )
            self._model = model
        return self._model

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} has no model yet; call fit or load")

    def _outputs(self, X: Any) -> Array:
        if not hasattr(self, "_predictor"):
            self._check_fitted()
        predictor = self._predictor
        if type(X) is list and (not X or type(X[0]) is dict or isinstance(X[0], Mapping)):
            return predictor.request_outputs(X)
        pairs = Frame(X, self.threads).read(predictor.schema, labelled=False)
        return predictor.outputs(batch for _, batch in pairs)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Predicts one of two classes from a table of raw values. `classes_[1]` is the positive one.

    The parameters are the options of `manyhot train`. Predicting is safe from many threads.
    """

    _loss = "logistic"

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from these rows once, in order. The first call fixes how columns are read."""
        return self._fit(X, y, sample_weight, partial=True, given_classes=classes)

    def decision_function(self, X: Any) -> Array:
        """The log odds of the positive class."""
        return self._outputs(X)

    def predict_proba(self, X: Any) -> Array:
        """A row of two probabilities for each row of `X`, which may be a list of dicts."""
        logits = self._outputs(X)
        chances = np.empty((len(logits), 2))
        both_probabilities(logits, MAX_LOGIT, chances)
        return chances

    def predict(self, X: Any) -> Array:
        chosen = (self._outputs(X) > 0).astype(int)
        labels: Array = self.classes_[chosen]
        return labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _classes(self, values: Array, given: Any, partial: bool) -> Classes:
        found = distinct_labels(values if given is None else np.asarray(given))[0]
        if partial and len(found) == 1 and found[0] in (0, 1):
            found = [False, True] if isinstance(found[0], bool) else [0, 1]
        if len(found) != 2:
            remedy = "; name both in classes=" if partial else ""
            remedy = ". Only binary classification is supported." if len(found) > 2 else remedy
            raise InputError(f"y must have two classes, but has {len(found)} class(es){remedy}")
        return found[0], found[1]

    def _adopt(self, model: Model | None, predictor: Predictor) -> None:
        super()._adopt(model, predictor)
        self.classes_ = np.array(predictor.schema.classes)


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Predicts a number from a table of raw values, by squared loss.

    The parameters are the options of `manyhot train`. Predicting is safe from many threads.
    """

    _loss = "squared"

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from these rows once, in order. The first call fixes how columns are read."""
        return self._fit(X, y, sample_weight, partial=True)

    def predict(self, X: Any) -> Array:
        """`X` may be a list of dicts."""
        return self._outputs(X)
