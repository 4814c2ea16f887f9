"""Which IDs a table drops when it is over `max_rows`."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu import index
from manyhot.ranks import Ranks
from manyhot.table.cpu.storage import zeros


def coldest(
    slots: Array, admitted: bool, size: int, number: int, ranks: Ranks
) -> tuple[Array, Array]:
    """The fields and IDs of the first `number` by last step, count, field and ID.

    They are chosen among the `size` admitted or waiting IDs of the index `slots`, without sorting,
    and come in the order of the index, which is the quickest to remove them in. `number`
    counts over all ranks, and each gets its own IDs among those.
    """
    warmth = zeros(size + 1, np.uint64)
    index.list_warmth(slots, admitted, warmth)
    warmth = warmth[:size]
    threshold = np.uint64(ranks.nth_least(warmth, number))
    candidates = zeros(int(np.count_nonzero(warmth <= threshold)) + 1, index.SLOT)
    del warmth
    candidates = candidates[: index.select(slots, admitted, threshold, candidates)]
    fields, ids = candidates["tag"] - 1, np.ascontiguousarray(candidates["id"])

    # Of the IDs that tie at the threshold, whole fields go, and then the low IDs of one more.
    step, count = divmod(int(threshold), 2**32)
    tied = (candidates["step"] == step) & (candidates["count"] == count)
    rank = np.where(tied, fields, -1)
    last_field = ranks.nth_least(rank.copy(), number)
    dropped, split = rank < last_field, rank == last_field
    lacking = number - ranks.total(int(np.count_nonzero(dropped)))
    last_id = ranks.nth_least(ids[split], lacking)
    chosen = (dropped | (split & (ids <= last_id))).nonzero()[0]
    return fields[chosen], ids[chosen]
