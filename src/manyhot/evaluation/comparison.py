"""Compare two models on the same rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation import by_label
from manyhot.evaluation.difference import TAIL, Difference
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import Metrics
from manyhot.models.scoring import ScoringModel


class Comparison:
    """How each label's loss differs from that of another model.

    The other model reads the log for itself, since it may take other columns.
    """

    def __init__(self, directory: Path, log: Log, loss: Loss) -> None:
        self._name = directory
        self.other = ScoringModel.load(directory)
        if self.other.loss is not loss:
            has_same_loss = self.other.loss.name == loss.name
            what = "other labels or classes" if has_same_loss else "another loss"
            raise InputError(f"--against {directory} has {what}, so they cannot be compared")
        self._loss = loss
        self._pieces = self._scored(log)
        self._outputs: list[Array] = []
        self._labels: list[Array] = []
        self._metrics = Metrics(loss)
        self._differences = [Difference() for _ in self._metrics.labels]

    def add(self, ids: Array | None, outputs: Array, labels: Array, weights: Array) -> Array:
        """Compare the next rows. Returns the other model's outputs."""
        theirs = self._next_outputs(labels)
        self._metrics.add(theirs, labels, weights)
        both = (self._loss.by_label(each, labels, weights) for each in (outputs, theirs))
        value = self._loss.of_one_label.value
        for difference, ours, other in zip(self._differences, *both, strict=True):
            difference.add(ids, value(*ours[:2]) - value(*other[:2]), ours[2])
        return theirs

    def summary(self) -> dict[str, Any]:
        """The other model's metrics. `difference` is below 0 where this model is better."""
        found = self._metrics.headline()
        labels = by_label(found).values()
        # Among many labels, one would otherwise look clearly worse by chance.
        tail = TAIL / len(labels)
        for figures, difference in zip(labels, self._differences, strict=True):
            figures |= difference.summary(tail)
        found["clearly_worse"] = any(figures["clearly_worse"] for figures in labels)
        return found

    def _scored(self, log: Log) -> Iterator[tuple[Array, Array]]:
        def score(_: Cells, batch: Batch) -> tuple[Array, Array]:
            return self.other.scorer.outputs(batch), batch.labels

        return log.map(self.other.schema, self.other.label_reader(), (), score)

    def _next_outputs(self, labels: Array) -> Array:
        """The other model's, for the next rows. Its batches end at other rows than ours."""
        rows = len(labels)
        while sum(map(len, self._labels)) < rows and (piece := next(self._pieces, None)):
            self._outputs.append(piece[0])
            self._labels.append(piece[1])
        outputs, self._outputs[:] = _split_off(self._outputs, rows)
        their_labels, self._labels[:] = _split_off(self._labels, rows)
        if not np.array_equal(their_labels, labels, equal_nan=True):
            raise InputError(f"--against {self._name} predicts another label or another class")
        return outputs


def _split_off(pieces: list[Array], rows: int) -> tuple[Array, list[Array]]:
    whole = np.concatenate(pieces)
    return whole[:rows], [whole[rows:]]
