"""Compare two models on the same rows."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation.groups import GroupSums
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import Metrics
from manyhot.models.scoring import ScoringModel

_TAIL = 0.025  # on each side of a 95% interval


class Comparison:
    """How each label's loss differs from that of another model.

    The other model reads the log for itself, since it may take other columns.
    """

    def __init__(self, directory: Path, log: Log, loss: Loss) -> None:
        self._name = directory
        self._other = ScoringModel.load(directory)
        if self._other.loss is not loss:
            what = (
                "other labels or classes" if self._other.loss.name == loss.name else "another loss"
            )
            raise InputError(f"--against {directory} has {what}, so they cannot be compared")
        self._loss = loss
        self._pieces = self._scored(log)
        self._outputs: list[Array] = []
        self._labels: list[Array] = []
        self._metrics = Metrics(loss)
        self._differences = [_Difference(loss.of_one_label) for _ in self._metrics.labels]

    def add(self, ids: Array | None, outputs: Array, labels: Array, weights: Array) -> None:
        theirs = self._next_outputs(labels)
        self._metrics.add(theirs, labels, weights)
        both = (self._loss.by_label(each, labels, weights) for each in (outputs, theirs))
        for difference, ours, other in zip(self._differences, *both, strict=True):
            difference.add(ids, other[0], *ours)

    def summary(self) -> dict[str, Any]:
        """The other model's metrics. `difference` is below 0 where this model is better."""
        found = self._metrics.headline()
        by_label = [*found["labels"].values()] if self._loss.has_several_labels else [found]
        # Among many labels, one would otherwise look clearly worse by chance.
        tail = _TAIL / len(by_label)
        for figures, difference in zip(by_label, self._differences, strict=True):
            figures |= difference.summary(tail)
        found["clearly_worse"] = any(figures["clearly_worse"] for figures in by_label)
        return found

    def _scored(self, log: Log) -> Iterator[tuple[Array, Array]]:
        def score(_: Cells, batch: Batch) -> tuple[Array, Array]:
            return self._other.scorer.outputs(batch), batch.labels

        return log.map(self._other.schema, self._other.label_reader(), (), score)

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


class _Difference:
    """The mean difference in one label's loss, with an interval.

    The interval takes groups as independent, or rows where it is given no groups.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._groups = GroupSums(2)
        self._moments = np.zeros(5)

    def add(
        self, ids: Array | None, theirs: Array, ours: Array, labels: Array, weights: Array
    ) -> None:
        weighted = weights * (self._loss.value(ours, labels) - self._loss.value(theirs, labels))
        if ids is None:
            self._moments += _moments(weights, weighted)
        else:
            self._groups.add(ids, np.zeros(len(ids)), np.column_stack([weights, weighted]))

    def summary(self, tail: float) -> dict[str, Any]:
        moments = self._moments + _moments(*self._groups.merged()[2].T)
        weight, total, squares, products, square_weights = moments.tolist()
        if not weight:
            return {"difference": None, "interval": None, "clearly_worse": False}
        mean = total / weight
        interval = None
        # Units of unequal weight tell less than as many equal ones.
        if (units := weight**2 / square_weights) > 1 + 1e-9:
            from scipy.special import stdtrit  # Only a comparison pays for loading it.

            spread = max(squares - 2 * mean * products + mean**2 * square_weights, 0)
            error = math.sqrt(spread * units / (units - 1)) / weight
            reach = float(stdtrit(max(units - 1, 1), 1 - tail)) * error
            interval = [mean - reach, mean + reach]
        is_worse = interval is not None and interval[0] > 0
        return {"difference": mean, "interval": interval, "clearly_worse": is_worse}


def _split_off(pieces: list[Array], rows: int) -> tuple[Array, list[Array]]:
    whole = np.concatenate(pieces)
    return whole[:rows], [whole[rows:]]


def _moments(weights: Array, weighted: Array) -> Array:
    """Sums over independent units, from each one's weight and its weighted difference."""
    terms = weights, weighted, weighted**2, weighted * weights, weights**2
    return np.array([term.sum() for term in terms])
