"""The losses of a training as it goes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.models.metrics import Metrics, SquaredMetrics, row_losses

MAX_POINTS = 200
_FIRST_WINDOW = 256


@dataclass
class Curve:
    """`progressive` covers the first pass, in which each row is scored before it is learned.

    A point has the rows learned so far, the training loss since the point before, and perhaps
    the validation loss.
    """

    progressive: Metrics | SquaredMetrics
    points: list[dict[str, Any]]
    rows: int = 0
    loss: float = 0.0
    weight: float = 0.0

    def add(self, outputs: Array, labels: Array, weights: Array, *, fresh: bool) -> None:
        """Adds a point whenever the rows have grown by an eighth."""
        if fresh:
            self.progressive.add(outputs, labels, weights)
        if isinstance(self.progressive, SquaredMetrics):
            losses = row_losses("squared", outputs, labels)
        else:
            # Single precision will do for a plot, and is several times as quick.
            losses = row_losses("logistic", outputs.astype(np.float32), labels)
        losses = losses * weights
        while len(losses):
            window = max(self._marked() // 8, _FIRST_WINDOW)
            count = min(window - self.rows, len(losses))
            self.rows += count
            self.loss += float(losses[:count].sum())
            self.weight += float(weights[:count].sum())
            losses, weights = losses[count:], weights[count:]
            if self.rows == window:
                self.mark()

    def mark(self, valid: float | None = None) -> None:
        if self.rows:
            train = float(f"{self.loss / self.weight:.6g}")
            self.points.append({"rows": self._marked() + self.rows, "train": train, "valid": None})
            self.rows, self.loss, self.weight = 0, 0.0, 0.0
        if valid is not None:
            self.points[-1] = self.points[-1] | {"valid": valid}
        if len(self.points) > MAX_POINTS:
            del self.points[1:-1:2]

    def _marked(self) -> int:
        return int(self.points[-1]["rows"]) if self.points else 0
