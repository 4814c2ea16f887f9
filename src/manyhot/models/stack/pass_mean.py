"""Each pass learns the rows anew in another order, and the linear model is the mean of them all.

Were a pass to go on from the one before, a row's notes would give its label away.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.learner import Pass
from manyhot.models.linear.beliefs import EARLIER
from manyhot.models.linear.learner import LinearLearner

_MEAN = "mean_of_orders"


def mean_columns(outputs: int) -> dict[str, int]:
    """An ID's last column has the mean of its evidence and precision. Tallies need no mean."""
    return {_MEAN: 2 * outputs}


@dataclass
class PassMean:
    """Between passes the linear model is the mean. Within one, the mean so far is kept aside.

    Attributes:
        start, mean: `Common.outputs` from before this training, and their mean so far.
    """

    linear: LinearLearner
    start: Array
    mean: Array

    @staticmethod
    def new(linear: LinearLearner) -> "PassMean":
        return PassMean(linear, linear.common.outputs.copy(), linear.common.outputs.copy())

    def begin(self, where: Pass) -> None:
        outputs = self.linear.common.outputs
        if where.is_first:
            self.start = outputs.copy()
            return
        self.mean = outputs.copy()
        outputs[:] = self.start
        spans = self.linear.beliefs.spans
        earlier = spans[EARLIER].start if EARLIER in spans else None
        for shard in self.linear.beliefs.shards:
            _set_aside(shard.used_rows, spans[_MEAN].start, spans[_MEAN].stop, earlier)

    def end(self, where: Pass) -> None:
        if where.is_first:
            return
        share = 1 / (where.number + 1)
        outputs = self.linear.common.outputs
        outputs[:] = self.mean + share * (outputs - self.mean)
        span = self.linear.beliefs.spans[_MEAN]
        for shard in self.linear.beliefs.shards:
            _average(shard.used_rows, span.start, span.stop, share)

    def to_saved(self) -> dict[str, Array]:
        return {"outputs_at_start": self.start, "mean_outputs": self.mean}

    @staticmethod
    def from_saved(linear: LinearLearner, saved: Mapping[str, Array]) -> "PassMean":
        return PassMean(
            linear, np.array(saved["outputs_at_start"]), np.array(saved["mean_outputs"])
        )


@kernel
def _set_aside(rows: Array, start: int, stop: int, earlier: int | None) -> None:
    """Keep the beliefs as the mean, and go back to those from column `earlier` on, or to none."""
    for row in rows:
        for column in range(stop - start):
            row[start + column] = row[column]
        for column in range(start):
            row[column] = 0 if earlier is None else row[earlier + column]


@kernel
def _average(rows: Array, start: int, stop: int, share: float) -> None:
    """Let the beliefs count for this share, beside the mean."""
    for row in rows:
        for column in range(stop - start):
            row[column] = row[start + column] + share * (row[column] - row[start + column])
