"""Each pass learns the rows anew in another order, and the linear model is the mean of them all.

Were a pass to go on from the one before, a row's notes would give its label away.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.models.learner import Pass
from manyhot.models.linear.learner import LinearLearner

_MEAN = "mean_of_orders"


def order_columns(outputs: int) -> dict[str, int]:
    return {_MEAN: 2 * outputs}


@dataclass
class Orders:
    """Between passes the linear model is the mean. Within one, the mean so far is kept aside.

    Attributes:
        start, mean: `Common.outputs` from before this training, and their mean so far.
    """

    linear: LinearLearner
    start: Array
    mean: Array

    @staticmethod
    def new(linear: LinearLearner) -> "Orders":
        return Orders(linear, linear.common.outputs.copy(), linear.common.outputs.copy())

    def begin(self, where: Pass) -> None:
        outputs = self.linear.common.outputs
        if where.is_first:
            self.start = outputs.copy()
            return
        self.mean = outputs.copy()
        outputs[:] = self.start
        present, mean = self._of_ids()
        aside = present.copy()
        self.linear.beliefs.discount(0)
        mean[:] = aside

    def end(self, where: Pass) -> None:
        if where.is_first:
            return
        for present, mean in (self._of_ids(), (self.linear.common.outputs, self.mean)):
            present -= mean
            present /= where.number + 1
            present += mean

    def to_saved(self) -> dict[str, Array]:
        return {"outputs_at_start": self.start, "mean_outputs": self.mean}

    @staticmethod
    def from_saved(linear: LinearLearner, saved: Mapping[str, Array]) -> "Orders":
        return Orders(linear, np.array(saved["outputs_at_start"]), np.array(saved["mean_outputs"]))

    def _of_ids(self) -> tuple[Array, Array]:
        """The evidence and precision as they stand, and their mean. Tallies depend on no order."""
        table = self.linear.table
        rows = table.rows[: table.next_row]
        mean = rows[:, table.columns[_MEAN]]
        return rows[:, : mean.shape[1]], mean
