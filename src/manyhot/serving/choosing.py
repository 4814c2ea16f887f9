"""Rank candidates by their worth, or draw one so that the model goes on learning about all.

The draw is inverse gap weighting (Foster and Rakhlin, 2020). Of K candidates, one that is worth
`gap` less than the best has the chance 1 / (K + greed * gap). The best share what is left.
"""

import math
import os
import random
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.errors import InputError
from manyhot.evaluation.worth import Values, output_values, worths
from manyhot.kernels.compiler.jit import inline, kernel_holding_gil
from manyhot.models.model import Model
from manyhot.models.scoring import ScoringModel

# The greed is this times the root of K and the rows learned, over the noise of one row's worth.
_GREED = 5.0
# It stops growing where exploring costs this share of the best worth, so that a change is noticed.
_LASTING_COST = 0.01

# Forked workers must not repeat each other's draws.
_RANDOM = random.Random()
os.register_at_fork(after_in_child=_RANDOM.seed)


class Chooser:
    """Ranks and draws candidates for a model as it is now. Threads may share it."""

    def __init__(self, model: Model | ScoringModel) -> None:
        self._schema, self._loss = model.schema, model.loss
        if isinstance(model, Model):
            baseline = model.learner.baseline
        else:
            baseline = model.loss.baseline().restore(model.state.learner["baseline"])
        self._rows = float(baseline.weight if model.schema.trials else baseline.rows)
        self._variances = None
        if not model.loss.has_classes:
            weight, first, second = (np.atleast_1d(each) for each in baseline.sums)
            weight = np.where(weight > 0, weight, 1)
            self._variances = np.maximum(second / weight - (first / weight) ** 2, 0)
        self._plain_values = None if model.loss.names else np.ones(1)

    def best_first(self, outputs: Array, count: int, values: Values | None = None) -> Array:
        """The places of the `count` rows that are worth most. Of equal ones, the earlier first."""
        if count < 1:
            raise InputError(f"top_k must be at least 1, not {count}")
        if values or outputs.ndim > 1:
            outputs = worths(self._loss.link(outputs), self._values(values))
        return np.argsort(-outputs, kind="stable")[:count]

    def choose(
        self, outputs: Array, values: Values | None = None, random_state: Any = None
    ) -> tuple[int, float]:
        """The place of one row, and the chance that it had."""
        if not len(outputs):
            raise InputError("there is no row to choose from")
        predictions = self._loss.link(outputs)
        chances = np.empty(len(outputs))
        of_outputs, draw = self._values(values), _draw(random_state)
        index = _choose(predictions, of_outputs, self._variances, self._rows, draw, chances)
        return index, chances.item(index)

    def _values(self, values: Values | None) -> Array:
        if not values and self._plain_values is not None:
            return self._plain_values
        return output_values(values, self._schema, self._loss, "values")


def _draw(random_state: Any) -> float:
    if random_state is None:
        return _RANDOM.random()
    if not isinstance(random_state, np.random.Generator | np.random.RandomState):
        random_state = np.random.default_rng(random_state)
    return float(random_state.random())


@kernel_holding_gil
def _choose(
    predictions: Array,
    values: Array,
    variances: Array | None,
    rows: float,
    draw: float,
    chances: Array,
) -> int:
    """Write every row's chance, and return the row in whose share the `draw` falls.

    `variances` are those of the labels, or None where the predictions are rates.
    """
    count = len(chances)
    by_row = predictions.reshape(count, len(values))
    best, size = 0, 0.0
    for row in range(count):
        worth = row_size = 0.0
        for k in range(len(values)):
            worth += values[k] * by_row[row, k]
            row_size += abs(values[k] * by_row[row, k])
        chances[row] = worth
        size = max(size, row_size)
        if worth > chances[best]:
            best = row
    variance = 0.0
    for k in range(len(values)):
        if variances is None:
            variance += values[k] ** 2 * by_row[best, k]
        else:
            variance += values[k] ** 2 * variances[k]
    greed = 0.0
    if variance > 0 and size > 0:
        noise = math.sqrt(variance)
        # A label far from zero, such as a year, has no more at stake than its spread.
        most = count / (_LASTING_COST * min(size, noise))
        greed = min(_GREED * math.sqrt(count * rows) / noise, most)
    _turn_into_chances(chances, chances[best], greed)
    for row in range(count):
        draw -= chances[row]
        if draw < 0:
            return row
    return best


@inline
def _turn_into_chances(worths: Array, best_worth: float, greed: float) -> None:
    left, ties = 1.0, 0
    for row in range(len(worths)):
        if worths[row] == best_worth:
            ties += 1
        else:
            left -= 1 / (len(worths) + greed * (best_worth - worths[row]))
    for row in range(len(worths)):
        gap = best_worth - worths[row]
        worths[row] = 1 / (len(worths) + greed * gap) if gap else left / ties
