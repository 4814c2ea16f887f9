"""Classifier and Regressor, with scikit-learn's conventions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.classes import MAX_CLASSES, are_rates, distinct_labels
from manyhot.data.features.schema import Classes
from manyhot.data.frames import Frame
from manyhot.errors import CheckpointError, InputError
from manyhot.estimators.base import FolderEstimator
from manyhot.evaluation.worth import Values
from manyhot.models.kinds import DEFAULT_KIND
from manyhot.models.learner import Setup
from manyhot.models.losses import LOSSES
from manyhot.models.losses.logistic import Logistic, write_both_probabilities
from manyhot.models.losses.poisson import Poisson
from manyhot.models.losses.softmax import Softmax
from manyhot.models.losses.squared import Squared
from manyhot.models.model import Model
from manyhot.models.saved import open_model
from manyhot.models.scoring import ScoringModel
from manyhot.options import in_keywords
from manyhot.serving.predictor import Predictor
from manyhot.serving.requests import Row
from manyhot.serving.uncertainty import Uncertainty, check_has_uncertainty
from manyhot.training.fit import fit
from manyhot.training.job import Job
from manyhot.training.options import LearningOptions, TrainOptions
from manyhot.training.start import StartingModel


@dataclass(eq=False, repr=False)
class _Estimator(FolderEstimator, LearningOptions):
    """Each parameter is the option of `manyhot train` with that name; None takes its default."""

    model: str = DEFAULT_KIND
    _has_classes: ClassVar[bool]

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, valid: tuple[Any, Any] | None = None
    ) -> Self:
        """`y` is the labels, or the names of their columns in `X`. `valid` is another such pair."""
        return self._fit(X, y, sample_weight, valid=valid)

    def top_k(
        self, X: Any, k: int, *, context: Row | None = None, values: Values | None = None
    ) -> tuple[Array, Array]:
        """The `k` highest predictions, best first, and the places of their rows in `X`.

        `values` says what each of several labels or classes is worth.
        """
        outputs = self._outputs(X, context)
        indices = self._predictor.chooser.best_first(outputs, k, values)
        return self._predictor.model.loss.link(outputs[indices]), indices

    def choose(
        self,
        X: Any,
        *,
        context: Row | None = None,
        values: Values | None = None,
        random_state: Any = None,
    ) -> tuple[int, float]:
        """The place of one row in `X`, mostly the best, and the chance that it had.

        `random_state` is a seed or a generator. The same seed repeats the same draw.
        """
        outputs = self._outputs(X, context)
        return self._predictor.chooser.choose(outputs, values, random_state)

    def explain(self, X: Any) -> Array:
        """The effect of each of `columns_` on each row's logit or number, beyond `base_`."""
        self._check_fitted()
        with self._lock:
            effects = self._predictor.explainer.effects
            return self._predictor.joined(map(effects, self._batches(X)), effects)

    def uncertainty(self, X: Any) -> Array:
        """The standard deviation of each row's logit or number, for a linear model."""
        self._check_fitted()
        check_has_uncertainty(self._predictor.model)
        with self._lock:
            uncertainty, scorer = Uncertainty.of_live(self._trained()), self._predictor.scorer

            def deviations(batch: Batch) -> Array:
                return uncertainty.deviations(batch, scorer.outputs(batch))

            return self._predictor.joined(map(deviations, self._batches(X)), deviations)

    @property
    def columns_(self) -> list[str]:
        """The columns that the model reads."""
        self._check_fitted()
        return self._predictor.schema.names

    @property
    def base_(self) -> Array:
        """The logit or number of a typical row."""
        self._check_fitted()
        with self._lock:
            return self._predictor.explainer.base

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.loss != Softmax.name
        inputs = tags.input_tags
        inputs.sparse = inputs.string = inputs.categorical = inputs.allow_nan = inputs.dict = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (model := state.get("_model")) is not None:
            self._adopt(model)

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
        earlier_columns = start.schema.names if start else None
        try:
            frame = self._frame(X, y, sample_weight)
            classes = None if start else self._classes(frame, given_classes, partial)
            job = Job(
                frame,
                self._options(None if start else frame.label_names, self._loss(start, classes)),
                None if valid is None else self._frame(*valid),
                classes=classes,
                partial=partial,
            )
            model, self.summary_ = fit(StartingModel(job, start))
        except InputError as error:
            error.args = (in_keywords(str(error), LearningOptions),)
            raise
        finally:
            if start is not None:
                self._adopt(start)  # An interrupted call may have changed it.
        self._adopt(model)
        if start is None:
            self.__dict__.pop("_loaded_from", None)
        if model.schema.names != earlier_columns:
            self.n_features_in_ = frame.width
            self.__dict__.pop("feature_names_in_", None)
            if frame.names is not None:
                self.feature_names_in_ = np.array(frame.names, object)
        return self

    def _frame(self, X: Any, y: Any, sample_weight: Any = None) -> Frame:
        frame = Frame(X, self.threads, type(self).__name__)
        frame.set_targets(y, sample_weight)
        return frame

    def _options(self, labels: list[str] | None, loss: str) -> TrainOptions:
        given = self._plain_values(option.name for option in fields(LearningOptions))
        given["loss"] = loss
        return TrainOptions(**given, label=labels)

    def _loss(self, start: Model | None, classes: Classes | None) -> str:
        fitting = [name for name, loss in LOSSES.items() if loss.has_classes == self._has_classes]
        if self.loss is not None and self.loss not in fitting:
            kind = type(self).__name__
            raise InputError(f"a {kind}'s loss is {' or '.join(fitting)}, not {self.loss!r}")
        if self.loss is not None:
            return self.loss
        if start is not None:
            return start.schema.loss
        if classes is None:
            return Squared.name
        return Logistic.name if len(classes) == 2 else Softmax.name

    def _classes(self, frame: Frame, given: Any, partial: bool) -> Classes | None:
        return None

    @classmethod
    def _opened(cls, path: Path) -> Self:
        model = ScoringModel.load(path)
        if model.loss.has_classes != cls._has_classes:
            other = "Classifier" if model.loss.has_classes else "Regressor"
            raise CheckpointError(f"{path} has {model.schema.loss} loss; use mh.{other}.load")
        estimator = cls(model.state.kind, **model.state.settings.to_saved())
        schema = model.schema
        estimator.set_params(loss=schema.loss, trials=schema.trials, offset=schema.offset)
        estimator._adopt(model)
        estimator.n_features_in_ = len(schema.columns)
        return estimator

    def _saver(self) -> Callable[..., object]:
        return self._trained().save

    def _adopt(self, model: Model | ScoringModel) -> None:
        self._model = model if isinstance(model, Model) else None
        self._predictor = Predictor(model)

    def _trained(self) -> Model:
        """The model that can learn. Scoring needs less, so a loaded one is read only now."""
        self._check_fitted()
        if self._model is None:
            with open_model(self._loaded_from[0]) as saved:
                self._check_folder_unchanged()
                setup = Setup(saved.state.schema, saved.state.settings, self.device)
                self._model = Model.restore(saved, setup)
        return self._model

    def _outputs(self, X: Any, context: Row | None = None) -> Array:
        if not hasattr(self, "_predictor"):  # Asking here spares a request two calls.
            self._check_fitted()
        predictor = self._predictor
        if isinstance(predictor.model, ScoringModel):  # Nothing changes it.
            return self._score(predictor, X, context)
        with self._lock:
            return self._score(self._predictor, X, context)

    def _score(self, predictor: Predictor, X: Any, context: Row | None) -> Array:
        if context is not None or _is_request(X):
            return predictor.request_outputs(X, context)
        return predictor.outputs(self._batches(X))

    def _batches(self, X: Any) -> Iterable[Batch]:
        if _is_request(X):
            return self._predictor.requests.batches(X)
        frame = Frame(X, self.threads, type(self).__name__)
        return (batch for _, batch in frame.read(self._predictor.schema))


def _is_request(X: Any) -> bool:
    return type(X) is list and (not X or type(X[0]) is dict or isinstance(X[0], Mapping))


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Predicts a class from a table of raw values. Of two, `classes_[1]` is the positive one.

    `y` may also be rates, or a table with a column for each of several labels of 0 and 1.
    The parameters are the options of `manyhot train`. Predicting is safe from many threads.
    """

    _has_classes = True

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from these rows once, in order. The first call fixes how columns are read."""
        with self._lock.writing():
            return self._fit(X, y, sample_weight, partial=True, given_classes=classes)

    def decision_function(self, X: Any, *, context: Row | None = None) -> Array:
        """The log odds of the positive class, or a logit for each of several classes or labels."""
        logits = self._outputs(X, context)
        is_pair = logits.ndim > 1 and logits.shape[1] == 2 and self._is_softmax
        return logits[:, 1] - logits[:, 0] if is_pair else logits

    def predict_proba(self, X: Any, *, context: Row | None = None) -> Array:
        """A probability for each of the `classes_` and each row. `X` may be a list of dicts."""
        logits = self._outputs(X, context)
        if logits.ndim > 1:
            return self._predictor.model.loss.link(logits)
        chances = np.empty((len(logits), 2))
        write_both_probabilities(logits, chances)
        return chances

    def predict(self, X: Any, *, context: Row | None = None) -> Array:
        logits = self._outputs(X, context)
        if logits.ndim > 1 and not self._is_softmax:
            return (logits > 0).astype(int)
        chosen = logits.argmax(1) if logits.ndim > 1 else (logits > 0).astype(int)
        labels: Array = self.classes_[chosen]
        return labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss != Logistic.name
        tags.classifier_tags.multi_label = self.loss != Softmax.name
        return tags

    @property
    def _is_softmax(self) -> bool:
        return self._predictor.model.loss.has_coupled_outputs

    def _classes(self, frame: Frame, given: Any, partial: bool) -> Classes:
        labels = frame.labels
        if labels.ndim > 1 or self.trials is not None:
            return 0, 1
        found = distinct_labels(labels if given is None else np.asarray(given))[0]
        has_fractions = any(isinstance(x, float) and not x.is_integer() for x in found)
        if has_fractions and are_rates(labels) and (len(found) != 2 or self.loss == Logistic.name):
            return 0, 1
        if has_fractions and len(found) > 2:
            raise InputError("Unknown label type: y is continuous, which mh.Regressor predicts")
        if partial and len(found) == 1 and found[0] in (0, 1):
            found = [False, True] if isinstance(found[0], bool) else [0, 1]
        if len(found) < 2:
            remedy = "; name all in classes=" if partial else ""
            raise InputError(f"y must have two classes or more, but has {len(found)} class{remedy}")
        if len(found) > 2 and self.loss == Logistic.name:
            raise InputError("Only binary classification is supported. Leave out loss='logistic'")
        if len(found) > MAX_CLASSES:
            raise InputError(f"y has {len(found):,} classes; the limit is {MAX_CLASSES:,}")
        return tuple(found)

    def _adopt(self, model: Model | ScoringModel) -> None:
        super()._adopt(model)
        labels = len(model.schema.labels)
        self.classes_ = np.arange(labels) if labels > 1 else np.array(model.schema.classes)


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Predicts a number from a table of raw values, or one for each column of `y`.

    The parameters are the options of `manyhot train`. Predicting is safe from many threads.
    """

    _has_classes = False

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from these rows once, in order. The first call fixes how columns are read."""
        with self._lock.writing():
            return self._fit(X, y, sample_weight, partial=True)

    def predict(self, X: Any, *, context: Row | None = None) -> Array:
        """`X` may be a list of dicts."""
        outputs = self._outputs(X, context)
        return self._predictor.model.loss.link(outputs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == Poisson.name
        return tags
