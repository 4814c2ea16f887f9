"""How much of the network's corrections a stack applies."""

from dataclasses import dataclass, field

import numpy as np

from manyhot.arrays import Array
from manyhot.models.losses.loss import Loss
from manyhot.models.stack.descent import Lesson

# The evidence of a pass covers about the last of this many parts of its rows.
_MEMORY = 4
# A bare share counts as much as slopes this far apart, which a few thousand rows give.
_SLOPE_RANGE = 100.0


@dataclass
class Trust:
    """The share of the corrections, from 0 to 1, that suits rows which the model has not learned.

    Attributes:
        slopes: those of these rows' loss in the share, at 0 and at 1.
        is_validated: whether they were held out. The rows being learned then have no say.
    """

    slopes: Array = field(default_factory=lambda: np.zeros(2))
    is_validated: bool = False

    @staticmethod
    def of_share(share: float) -> "Trust":
        """One that was validated."""
        return Trust(_SLOPE_RANGE * np.array([-share, 1 - share]), is_validated=True)

    @property
    def share(self) -> float:
        """Where a straight line between the slopes crosses zero."""
        at_none, at_all = self.slopes.tolist()
        if not at_none < 0:
            return 0.0
        return float(at_none / (at_none - max(at_all, 0)))

    def follow(self, slopes: Array, rows: int, rows_so_far: int) -> None:
        """Take in the `share_slopes` of rows that were scored before they were learned."""
        if not self.is_validated:
            self.slopes = self.slopes * (1 - rows / rows_so_far) ** (_MEMORY - 1) + slopes


def share_slopes(loss: Loss, lesson: Lesson, corrections: Array) -> Array:
    ends = lesson.slopes(loss, 0.0), lesson.slopes(loss, corrections)
    return np.nan_to_num([(slopes * corrections).sum() for slopes in ends])
