"""Find the largest of many scores, inside a kernel."""

from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.words import float_bits
from manyhot.kernels.compiler.jit import inline, subroutine

_LOW_HALF = 2**32 - 1


@inline
def key_of(score: float, number: int) -> int:
    """Keys rise with a score that is not negative. Of equal scores, the lower number wins."""
    return int(float_bits(np.float32(score)) << 32 | (_LOW_HALF - np.int64(number)))


@inline
def number_in(key: int) -> Any:
    """It is unsigned, which spares an index the test for a negative one."""
    return np.uint32(_LOW_HALF - (key & _LOW_HALF))


@subroutine
def put_largest_first(keys: Array, count: int, wanted: int) -> int:
    """Move the `wanted` largest of the first `count` keys to the front. Returns how many."""
    low, high = 0, count
    while low < wanted < high:
        a, b, c = keys[low], keys[(low + high) // 2], keys[high - 1]
        # The middle one of three. It is not the least, so both sides get a key.
        pivot = max(min(a, b), min(max(a, b), c)) if high - low > 2 else max(a, c)
        edge = low
        for place in range(low, high):
            # Swapping every key saves a branch that cannot be predicted.
            key = keys[np.uint64(place)]
            keys[np.uint64(place)] = keys[np.uint64(edge)]
            keys[np.uint64(edge)] = key
            edge += key >= pivot
        low, high = (edge, high) if edge <= wanted else (low, edge)
    return min(count, wanted)
