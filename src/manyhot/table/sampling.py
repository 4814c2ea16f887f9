"""Draw a table's IDs by how often they have occurred."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import MAX_SEEN
from manyhot.ranks import Ranks
from manyhot.table.base import BaseTable
from manyhot.table.snapshot import slots_in_order


def draw_by_count(
    table: BaseTable, field: int, power: float, shares: Array, ranks: Ranks
) -> tuple[Array, Array]:
    """The admitted ID at each of these shares of all ranks' count ** power, and its log chance.

    IDs are taken in rising order, so a draw does not depend on where the index keeps them.
    """
    slots = slots_in_order(table, admitted=True, field=field)
    counts = np.maximum(slots["count"] & MAX_SEEN, 1)
    # Over the greatest count, no power overflows.
    weights = (counts / max(ranks.gather("a sample", int(counts.max(initial=1))))) ** power
    ends = weights.cumsum()
    own_total = float(ends[-1]) if len(ends) else 0.0
    sizes, totals = zip(*ranks.gather("a sample", [len(shares), own_total]), strict=True)
    rank_ends = np.cumsum(totals)
    if rank_ends[-1] == 0:
        raise ValueError("cannot sample from a field that has no rows")

    points = ranks.all_gather("a sample", shares) * rank_ends[-1]
    is_here = rank_ends.searchsorted(points, side="right") == ranks.rank
    own_start = rank_ends[ranks.rank] - own_total
    places = ends.searchsorted(points[is_here] - own_start, side="right").clip(max=len(ends) - 1)
    ids = np.zeros(len(points), np.int64)
    ids[is_here] = slots["id"][places]
    logarithms = np.zeros(len(points))
    logarithms[is_here] = np.log(weights[places] / rank_ends[-1])
    asked = slice(sum(sizes[: ranks.rank]), sum(sizes[: ranks.rank + 1]))
    return ranks.all_reduce(ids)[asked], ranks.all_reduce(logarithms)[asked]
