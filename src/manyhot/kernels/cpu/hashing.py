"""Hashes of integers. Saved models depend on them, so they never change."""

import numpy as np

from manyhot.kernels.compiler.jit import inline

# Numba turns uint64 into a signed or float type beside a plain integer, so constants are typed.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)


@inline
def mix(x: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection in which every input bit moves every output bit."""
    x = (x ^ (x >> np.uint64(30))) * _FIRST
    x = (x ^ (x >> np.uint64(27))) * _SECOND
    return x ^ (x >> np.uint64(31))


@inline
def combine(state: np.uint64, value: int | np.integer) -> np.uint64:
    """Take the 64 bits of `value` into a running hash."""
    return mix((state + GOLDEN) ^ np.uint64(value))


@inline
def scale_down(bits: np.uint64, size: int) -> int:
    """Read a hash as a number in range(size) that rises with it. `size` is below 2**32."""
    return int(np.int64(((bits >> np.uint64(32)) * np.uint64(size)) >> np.uint64(32)))


@inline
def unit_interval(bits: np.uint64) -> float:
    """Read a hash as a number in [0, 1)."""
    return float(bits >> np.uint64(11)) * 2.0**-53
