"""Where a training stands: all that a checkpoint needs, since the rows follow from the seed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import Metrics
from manyhot.models.model import Model
from manyhot.models.saved import SavedModel

MAX_POINTS = 200
_FIRST_WINDOW = 256
_WINDOWS_PER_DOUBLING = 8
# One pass straight from the log; passes until validation stops improving; and the two ways to
# take in the held-out rows after that: all rows anew, or just those on top of the best model.
STREAM, SEARCH, REFIT, TOP_UP = "stream", "search", "refit", "top up"


class Curve:
    """The learning curve, and the metrics of the first pass, which scores a row and then learns it.

    A point has the rows learned so far, the training loss since the point before, and perhaps
    the validation loss.
    """

    def __init__(self, loss: Loss, points: list[dict[str, Any]]) -> None:
        self.progressive = Metrics(loss)
        self.points = points
        self._loss = loss
        # Since the last point.
        self._rows = 0
        self._loss_sum = 0.0
        self._weight = 0.0

    def add(self, outputs: Array, labels: Array, weights: Array, *, first_pass: bool) -> None:
        """Adds a point whenever the rows have grown by an eighth."""
        if first_pass:
            losses = self.progressive.add(outputs, labels, weights) * weights
        else:
            losses = self._loss.value(outputs, labels) * weights
        while len(losses):
            window = max(self._marked_rows() // _WINDOWS_PER_DOUBLING, _FIRST_WINDOW)
            count = min(window - self._rows, len(losses))
            self._rows += count
            self._loss_sum += float(losses[:count].sum())
            self._weight += float(weights[:count].sum())
            losses = losses[count:]
            weights = weights[count:]
            if self._rows == window:
                self.mark()

    def mark(self, valid: float | None = None) -> None:
        if self._rows:
            rows = self._marked_rows() + self._rows
            train = float(f"{self._loss_sum / self._weight:.6g}")
            self.points.append({"rows": rows, "train": train, "valid": None})
            self._rows = 0
            self._loss_sum = self._weight = 0.0
        if valid is not None:
            self.points[-1] = self.points[-1] | {"valid": valid}
        if len(self.points) > MAX_POINTS:
            del self.points[1:-1:2]

    def to_saved(self) -> dict[str, Array]:
        """All but the points, which belong to the model."""
        window = np.array([self._rows, self._loss_sum, self._weight])
        return self.progressive.to_saved() | {"window": window}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.progressive.restore(saved)
        rows, self._loss_sum, self._weight = saved["window"].tolist()
        self._rows = int(rows)

    def _marked_rows(self) -> int:
        return int(self.points[-1]["rows"]) if self.points else 0


@dataclass
class Position:
    """A place in a training, in rows learned since the start of the stage, over all its passes.

    Attributes:
        order, hold_out: what the plan was, which a resumed run must keep to.
        best_at: where the validation loss was lowest.
        gained_at: where it last fell clearly.
        mid_pass_loss: the last validation loss within the present pass.
    """

    stage: str
    order: str
    hold_out: str | None
    done: int = 0
    best_at: int = 0
    gained_at: int = 0
    best_loss: float | None = None
    mid_pass_loss: float | None = None
    best_metrics: dict[str, Any] = field(default_factory=dict)


@dataclass
class TrainingState:
    """The model, its place and its curve, and the best model so far if that lies behind."""

    model: Model
    position: Position
    curve: Curve
    best: SavedModel | None = None
