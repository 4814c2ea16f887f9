"""How sure a linear model is of each row's output."""

import math
from collections.abc import Callable

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.errors import InputError
from manyhot.models.linear.common import Common
from manyhot.models.linear.learner import COMMON, LinearLearner
from manyhot.models.linear.scorer import sum_rows
from manyhot.models.losses.loss import Loss
from manyhot.models.model import Model
from manyhot.models.saved import WEIGHTS, SavedModel
from manyhot.models.scoring import ScoringModel

_GAUSSIAN_KIND = "linear"
# A prior is itself an estimate, and comes out too narrow where IDs are rare. So its log is raised
# by this many standard errors, which was chosen on twenty generated logs.
_PRIOR_ERRORS = 1.25
# Averaging a rate over a logit of variance V shrinks that logit by the root of 1 + this times V
# (MacKay, 1992).
_SHRINKAGE = math.pi / 8


def why_no_uncertainty(model: Model | ScoringModel) -> str | None:
    if model.kind != _GAUSSIAN_KIND:
        return (
            f"uncertainty comes from the Gaussian weights of --model {_GAUSSIAN_KIND}, "
            f"and this model is {model.kind}"
        )
    if isinstance(model, ScoringModel) and model.state.export:
        return (
            "uncertainty comes from the weights' precisions, which an export leaves out; "
            "use the model that it was exported from"
        )
    return None


def check_has_uncertainty(model: Model | ScoringModel) -> None:
    if reason := why_no_uncertainty(model):
        raise InputError(reason)


class Uncertainty:
    """The standard deviation of each output around the true one. Threads may share it."""

    def __init__(self, loss: Loss, common: Common, precisions: Callable[[Batch], Array]) -> None:
        """`precisions` gives those of a batch's features, by output."""
        self._common = common
        self._precisions = precisions
        self._is_logistic = loss.of_one_label.is_binary
        # Adagrad's sum of squared slopes is the Fisher information. The last is of the shared term.
        information = common.priors.to_saved()["squares"].T
        errors = np.sqrt(1 / information[:-1] + 1 / information[-1])
        self._wide_priors = common.priors.precisions * np.exp(-_PRIOR_ERRORS * errors)

    @staticmethod
    def of_live(model: Model) -> "Uncertainty":
        """That of a model that is learning. It holds only until more is learned."""
        check_has_uncertainty(model)
        assert isinstance(model.learner, LinearLearner)
        beliefs = model.learner.beliefs

        def precisions(batch: Batch) -> Array:
            return beliefs.split(beliefs.read(batch.fields, batch.ids))[1]

        return Uncertainty(model.loss, model.learner.common, precisions)

    @staticmethod
    def of_saved(saved: SavedModel, model: ScoringModel) -> "Uncertainty":
        """That of a `model` made of what is `saved`, to which it adds only the precisions."""
        check_has_uncertainty(model)
        table = model.tables[WEIGHTS]
        # An unknown ID's row is -1, and so the last.
        by_row = np.zeros((len(table) + 1, model.loss.output_count), np.float32)
        for part in saved.source.parts(WEIGHTS):
            if "precision" in part:
                by_row[table.find(part["field"], part["id"])] = part["precision"]
        (common,) = saved.source.parts(COMMON)
        return Uncertainty(
            model.loss,
            Common.from_saved(common, saved.state.settings.l1),
            lambda batch: by_row[table.find(batch.fields, batch.ids)],
        )

    def _variances(self, batch: Batch) -> Array:
        """What the rows' features add, by output."""
        common = self._common
        precisions = self._precisions(batch).clip(min=0)
        widening = (precisions + common.priors.precisions[batch.fields]) / (
            precisions + self._wide_priors[batch.fields]
        )
        spreads = common.spreads(batch, precisions) * widening
        return sum_rows(batch, spreads * batch.values[:, None])

    def deviations(self, batch: Batch, outputs: Array) -> Array:
        """The standard deviation of each of the rows' `outputs`."""
        variances = self._common.bias_variances + self._variances(batch)
        variances = (variances * self._common.noise**2).reshape(outputs.shape)
        if self._is_logistic:
            # The model is fitted to rates, which are averages over what it does not know. So it
            # shrinks a true logit, and the prior that it learns from those logits too.
            variances *= (1 + _SHRINKAGE * variances) ** 2
            shift = variances / 2 * np.tanh(outputs / 2)
            variances += shift**2
        deviations: Array = np.sqrt(variances)
        return deviations
