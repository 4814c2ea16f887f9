"""Find the largest of many scores, inside a kernel."""

from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.words import float_bits
from manyhot.kernels.compiler.jit import inline, subroutine

_LOW_HALF = 2**32 - 1
_MOST_SAMPLES = 32


@inline
def key_of(score: float, number: int) -> int:
    """An integer that rises with a score of at least 0. Of equal scores, the lower number wins."""
    return int(float_bits(np.float32(score)) << 32 | (_LOW_HALF - np.int64(number)))


@inline
def number_in(key: int) -> Any:
    """The number that a key was made with. Unsigned, it spares an index the test for a sign."""
    return np.uint32(_LOW_HALF - (key & _LOW_HALF))


@inline
def _pivot(keys: Array, low: int, high: int, wanted: int) -> int:
    """The second largest of a few, so many that it likely lies a little after the wanted ones.

    It is never the least of the keys, so that both sides get one.
    """
    size = high - low
    if size == 2:
        return int(max(keys[low], keys[low + 1]))
    samples = min(max(size // (wanted - low + 1), 3), _MOST_SAMPLES)
    first = second = -1
    for place in range(low, high, size // samples):
        second = max(second, min(first, keys[place]))
        first = max(first, keys[place])
    return second


@subroutine
def put_largest_first(keys: Array, count: int, wanted: int) -> int:
    """Move the `wanted` largest of `count` different keys to the front. Returns how many."""
    low, high = 0, count
    while low < wanted < high:
        pivot, edge = _pivot(keys, low, high, wanted), low
        for place in range(low, high):
            # Swapping every key saves a branch that cannot be predicted.
            key = keys[np.uint64(place)]
            keys[np.uint64(place)] = keys[np.uint64(edge)]
            keys[np.uint64(edge)] = key
            edge += key >= pivot
        low, high = (edge, high) if edge <= wanted else (low, edge)
    return min(count, wanted)
