"""Which IDs a table drops."""

import numpy as np

from manyhot.arrays import Array


def coldest(slots: Array, number: int) -> Array:
    """The first `number` slots by last step, count, field and ID, whatever their order."""
    warmth = slots["step"].astype(np.uint64) << np.uint64(32) | slots["count"]
    threshold = np.partition(warmth, number - 1)[number - 1]
    colder, tied = slots[warmth < threshold], slots[warmth == threshold]
    order = np.lexsort((tied["id"], tied["tag"]))
    return np.concatenate([colder, tied[order[: number - len(colder)]]])
