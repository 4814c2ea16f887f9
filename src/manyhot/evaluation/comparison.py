"""Compare two models on the same rows."""

import math
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import Metrics

_NORMAL_95 = 1.959964


class Comparison:
    """The mean difference in loss, with an interval that takes rows as independent."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._other = Metrics(loss)
        self._sums = np.zeros(5)

    def add(self, outputs: Array, other_outputs: Array, labels: Array, weights: Array) -> None:
        self._other.add(other_outputs, labels, weights)
        ours, theirs = (self._loss.value(x, labels) for x in (outputs, other_outputs))
        weighted = weights * (ours - theirs)
        terms = weights, weighted, weighted**2, weighted * weights, weights**2
        self._sums += [term.sum() for term in terms]

    def summary(self) -> dict[str, Any]:
        """The other model's metrics. `difference` is below 0 where this model is better."""
        weight, total, squares, products, square_weights = self._sums
        mean = total / weight
        interval = None
        if (effective_rows := weight**2 / square_weights) > 1:
            spread = max(squares - 2 * mean * products + mean**2 * square_weights, 0)
            error = math.sqrt(spread * effective_rows / (effective_rows - 1)) / weight
            interval = [float(mean - _NORMAL_95 * error), float(mean + _NORMAL_95 * error)]
        return self._other.headline() | {"difference": float(mean), "interval": interval}
