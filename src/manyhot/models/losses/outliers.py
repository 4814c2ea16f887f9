"""Keep one absurd label from ruining a model."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.losses.baseline import Baseline

# A label counts as at most this many times as far out as any before it. Each such label sets a
# new record, so large labels that are real count in full after a few.
_MOST_OVER_RECORD = 8.0
# The first labels set the first record, but for this share of them.
_UNUSUAL_SHARE = 0.02


def usual_range(labels: Array) -> tuple[Array, Array]:
    """The median of a sample, and how far from it all but the most unusual labels lie."""
    # A label that the whole sample lacks counts as 0.
    labels = np.where(np.isnan(labels).all(0), 0, labels.astype(np.float64))
    median = np.nanmedian(labels, 0)
    distances = np.abs(labels - median)
    usual = np.nanquantile(distances, 1 - _UNUSUAL_SHARE, 0, method="higher")
    return median, np.where(usual > 0, usual, np.nanmax(distances, 0))


class BoundedBaseline(Baseline):
    """That of labels which may be any size."""

    def begin(self, sample: Batch) -> None:
        self.origin, self.record = usual_range(self.absorbed(sample).labels)

    def _bounded(self, labels: Array, *, first_pass: bool) -> Array:
        """In the first pass the labels move the `record`."""
        bounded = labels.astype(np.float64)
        matrix = bounded.reshape(len(labels), -1)
        origins, records = np.empty((2, matrix.shape[1]))
        origins[:] = self.origin
        records[:] = self.record
        _pull_in(matrix, origins, records, first_pass)
        self.record = records.reshape(labels.shape[1:])
        return bounded


@kernel
def _pull_in(labels: Array, origins: Array, records: Array, first_pass: bool) -> None:
    for row in range(len(labels)):
        for k in range(len(origins)):
            distance = abs(labels[row, k] - origins[k])
            if not distance > records[k]:
                continue
            limit = records[k] * _MOST_OVER_RECORD if first_pass else records[k]
            if distance > limit > 0:
                labels[row, k] = origins[k] + (limit if labels[row, k] > origins[k] else -limit)
                distance = limit
            if first_pass:
                records[k] = distance
