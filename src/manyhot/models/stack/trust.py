"""How much of the network's corrections a stack applies."""

from dataclasses import dataclass, field

import numpy as np

from manyhot.arrays import Array
from manyhot.models.losses.loss import Loss
from manyhot.models.stack.descent import NetworkRows

# The evidence of a pass covers about the last of this many parts of its rows.
_MEMORY = 4
# A few validation rows cannot tell the share. So it has a prior, of this mean and precision.
_USUAL_SHARE = 0.75
_PRIOR_PRECISION = 12.0
# The precision of a share that is taken over from another model. A few thousand rows give it.
_ADOPTED_PRECISION = 100.0


@dataclass
class Trust:
    """The share of the corrections, from 0 to 1, that suits rows which the model has not learned.

    Attributes:
        gradients: those of these rows' negative log likelihood in the share, at 0 and at 1.
        is_validated: whether they were held out. The rows being learned then have no say.
    """

    gradients: Array = field(default_factory=lambda: np.zeros(2))
    is_validated: bool = False

    @staticmethod
    def of_share(share: float) -> "Trust":
        """One that was validated."""
        gradients = _gradients_around(share, _ADOPTED_PRECISION) - _prior_gradients()
        return Trust(gradients, is_validated=True)

    @property
    def share(self) -> float:
        """Where a straight line between the gradients crosses zero."""
        at_none, at_all = (self.gradients + _prior_gradients()).tolist()
        if not at_none < 0:
            return 0.0
        return float(at_none / (at_none - max(at_all, 0)))

    def follow(self, gradients: Array, rows: int, rows_so_far: int) -> None:
        """Take in the `share_gradients` of rows that were scored before they were learned."""
        self.gradients = self.gradients * (1 - rows / rows_so_far) ** (_MEMORY - 1) + gradients


def _gradients_around(share: float, precision: float) -> Array:
    return np.array([-share * precision, (1 - share) * precision])


def _prior_gradients() -> Array:
    return _gradients_around(_USUAL_SHARE, _PRIOR_PRECISION)


def share_gradients(loss: Loss, block: NetworkRows, corrections: Array) -> Array:
    ends = block.gradients(loss, 0.0), block.gradients(loss, corrections)
    in_share: Array = np.nan_to_num([(gradients * corrections).sum() for gradients in ends])
    return in_share
