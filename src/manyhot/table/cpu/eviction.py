"""Which IDs a table drops when it is over `max_rows`."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu import index
from manyhot.ranks import Ranks
from manyhot.table.cpu.storage import zeros


def coldest(
    slots: Array, admitted: bool, step: int, size: int, number: int, ranks: Ranks
) -> tuple[Array, Array]:
    """The fields and IDs of the first `number` by warmth at this step, field and ID.

    They are chosen among the `size` admitted or waiting IDs of the index `slots`, without sorting,
    and come in the order of the index, which is the quickest to remove them in. `number`
    counts over all ranks, and each gets its own IDs among those.
    """
    warmth = _warmth(slots, admitted, step, size)
    # Ranks compare integers, and positive floats are in the order of their bits.
    threshold = float(np.int64(ranks.nth_least(warmth.view(np.int64), number)).view(np.float64))
    candidates = zeros(int(np.count_nonzero(warmth <= threshold)) + 1, index.SLOT)
    del warmth
    candidates = candidates[: index.select_cold(slots, admitted, step, threshold, candidates)]
    fields = candidates["tag"] - 1
    ids = np.ascontiguousarray(candidates["id"])

    # Of the IDs that tie at the threshold, whole fields go, and then the low IDs of one more.
    tied = _warmth(candidates, admitted, step, len(candidates)) == threshold
    rank = np.where(tied, fields, -1)
    last_field = ranks.nth_least(rank.copy(), number)
    dropped = rank < last_field
    split = rank == last_field
    lacking = number - ranks.total(int(np.count_nonzero(dropped)))
    last_id = ranks.nth_least(ids[split], lacking)
    chosen = (dropped | (split & (ids <= last_id))).nonzero()[0]
    return fields[chosen], ids[chosen]


def _warmth(slots: Array, admitted: bool, step: int, size: int) -> Array:
    warmth = zeros(size + 1, np.float64)
    index.list_warmth(slots, admitted, step, warmth)
    return warmth[:size]
