"""How sure a linear model is of each row's output."""

from collections.abc import Callable

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.errors import InputError
from manyhot.models.linear.scorer import LiveScorer
from manyhot.models.model import Model
from manyhot.models.saved import ModelState

Deviations = Callable[[Batch], Array]
_GAUSSIAN_KIND = "linear"


def check_has_uncertainty(state: ModelState | Model) -> None:
    if state.kind != _GAUSSIAN_KIND:
        raise InputError(
            f"uncertainty comes from the Gaussian weights of --model {_GAUSSIAN_KIND}, "
            f"and this model is {state.kind}"
        )
    if isinstance(state, ModelState) and state.export:
        raise InputError(
            "uncertainty comes from the weights' precisions, which an export leaves out; "
            "use the model that it was exported from"
        )


def deviations_of(model: Model) -> Deviations:
    """What gives the standard deviation of each row's output. Threads may share it."""
    scorer = model.scorer
    assert isinstance(scorer, LiveScorer)
    return scorer.deviations
