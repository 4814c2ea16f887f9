"""Draw a table's IDs by how often they occur.

Listing the IDs reads the whole index, so a list serves many draws. Each draw is then a bisection,
and its chance is exact however old the list is.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import MAX_SEEN
from manyhot.ranks import Ranks
from manyhot.table.base import BaseTable

# An ID keeps its whole count until it has missed this many of its usual occurrences. One that goes
# on as before misses as many 2% of the time.
_MISSES_FORGIVEN = 4
# Listing this many IDs takes less than the quickest training step, so a list is kept for a step
# for each such number.
_LISTED_PER_STEP = 1024
# Passing over a row of another field takes this share of the time of listing one.
_COST_OF_PASSING = 1 / 16
# A table that has grown by this factor is listed anew at once. Its growth has cost more.
_MAX_GROWTH = 1.25


class Chances:
    """A field's IDs that have a row, each with the weight `faded count ** power`.

    They are in rising order, so that a draw does not depend on where the index keeps them.
    """

    def __init__(self, table: BaseTable, field: int, power: float) -> None:
        pieces = [slots.copy() for slots in table.slots(admitted=True, field=field)]
        slots = np.concatenate(pieces)
        order = slots["id"].argsort()
        self._ids = slots["id"][order]
        logarithms = np.log(faded_counts(slots)[order]) * power
        # Weights are kept as shares of the greatest, so that no power overflows.
        self._log_greatest = float(logarithms.max()) if len(logarithms) else 0.0
        weights = np.exp(logarithms - self._log_greatest)
        self._bounds = np.append(0, weights.cumsum())

        self._removals = table.removals
        self._rows = len(table)
        self._listed_at = table.step, table.lookups, len(table)
        cost = len(self._ids) + len(table) * _COST_OF_PASSING
        self._last_step = table.step + int(cost / _LISTED_PER_STEP) - 1

    def is_recent(self, table: BaseTable) -> bool:
        # An ID that has gone must not be drawn, since its lookup would bring it back.
        if table.removals != self._removals:
            return False
        if self._listed_at == (table.step, table.lookups, len(table)):
            return True
        has_grown = len(table) > self._rows * _MAX_GROWTH
        return len(self._ids) > 0 and table.step <= self._last_step and not has_grown

    def draw(self, shares: Array, ranks: Ranks) -> tuple[Array, Array]:
        """The ID at each of these shares of all ranks' weight, and the logarithm of its chance."""
        own = [len(shares), self._log_greatest, float(self._bounds[-1])]
        sizes, log_greatest, totals = np.array(ranks.gather("a sample", own)).T
        if not totals.any():
            raise ValueError("cannot sample from a field that has no rows")
        scales = np.exp((log_greatest - log_greatest[totals > 0].max()).clip(max=0))
        rank_bounds = np.append(0, (totals * scales).cumsum())

        points = ranks.all_gather("a sample", shares) * rank_bounds[-1]
        start, end = rank_bounds[ranks.rank : ranks.rank + 2]
        is_here = (start <= points) & (points < end)
        own_points = (points[is_here] - start) / scales[ranks.rank]
        places = self._bounds[1:-1].searchsorted(own_points, side="right")
        weights = (self._bounds[places + 1] - self._bounds[places]) * scales[ranks.rank]
        ids = np.zeros(len(points), np.int64)
        ids[is_here] = self._ids[places]
        logarithms = np.zeros(len(points))
        logarithms[is_here] = np.log(weights / rank_bounds[-1])
        first = int(sizes[: ranks.rank].sum())
        asked = slice(first, first + len(shares))
        return ranks.all_reduce(ids)[asked], ranks.all_reduce(logarithms)[asked]


def faded_counts(slots: Array) -> Array:
    """Each of a field's counts, at least 1, over the square of how far its ID is overdue.

    An ID is measured against its own rate, so that a rare one is not taken for one that has gone.
    Time ends at the field's last counted lookup. By the table's steps, all IDs of a field that is
    frozen or left out would be overdue, and the frequent ones most.
    """
    seen = slots["count"] & MAX_SEEN
    last_step = float(slots["step"].max(initial=0, where=seen > 0))
    counts = np.maximum(seen, 1).astype(np.float64)
    idle_steps = last_step - slots["step"]
    misses = idle_steps * counts / (last_step + 1)
    faded: Array = counts / np.maximum(misses / _MISSES_FORGIVEN, 1) ** 2
    return faded
