"""How two models differ on the same rows."""

import math
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.evaluation.groups import GroupSums

TAIL = 0.025  # on each side of a 95% interval


class Difference:
    """The mean difference in a measure, such as one label's loss, with an interval.

    The interval takes groups as independent, or rows where it is given no groups.
    """

    def __init__(self) -> None:
        self._groups = GroupSums(2)
        self._moments = np.zeros(5)

    def add(self, ids: Array | None, differences: Array, weights: Array) -> None:
        weighted = weights * differences
        if ids is None:
            self._moments += _moments(weights, weighted)
        else:
            self._groups.add(ids, np.zeros(len(ids)), np.column_stack([weights, weighted]))

    def summary(self, tail: float, *, is_higher_better: bool = False) -> dict[str, Any]:
        moments = self._moments + _moments(*self._groups.merged()[2].T)
        weight, total, squares, products, square_weights = moments.tolist()
        if not weight:
            return {"difference": None, "interval": None, "clearly_worse": False}
        mean = total / weight
        interval = None
        # Units of unequal weight tell less than as many equal ones.
        if (units := weight**2 / square_weights) > 1 + 1e-9:
            spread = max(squares - 2 * mean * products + mean**2 * square_weights, 0)
            error = math.sqrt(spread * units / (units - 1)) / weight
            interval = interval_around(mean, error, units, tail)
        is_worse = interval is not None and (
            interval[1] < 0 if is_higher_better else interval[0] > 0
        )
        return {"difference": mean, "interval": interval, "clearly_worse": is_worse}


def interval_around(mean: float, error: float, units: float, tail: float) -> list[float]:
    """Student's, for a mean over so many independent units."""
    from scipy.special import stdtrit  # Only an interval pays for loading it.

    reach = float(stdtrit(max(units - 1, 1), 1 - tail)) * error
    return [mean - reach, mean + reach]


def _moments(weights: Array, weighted: Array) -> Array:
    """Sums over independent units, from each one's weight and its weighted difference."""
    terms = weights, weighted, weighted**2, weighted * weights, weights**2
    return np.array([term.sum() for term in terms])
