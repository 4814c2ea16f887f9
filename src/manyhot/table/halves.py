"""Weights in half precision: two lie in each float32 cell of a row, before the float32 state.

An optimizer's step is often smaller than the gap between two such numbers. Its result is therefore
rounded up or down by chance, so that on average nothing is lost.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.hashing import GOLDEN

# Float32 can tell this many places between two neighbouring numbers of float16.
NOISE_LEVELS = 4096
# Odd, and near the levels over the golden ratio, so that neighbouring columns differ much.
_NOISE_STRIDE = 2531
# Beyond this, finding a number's power of two would overflow.
_LARGEST_ROUNDED = 2.0**100


@dataclass(frozen=True)
class Half:
    """A type of 16 bits. Kernels take its arrays as integers of the type `stored`."""

    stored: type[np.integer]
    fraction_bits: int
    least_gap: float

    def pack(self, values: Array) -> Array:
        """The cells of rows that hold the nearest halves."""
        count, width = values.shape
        halves = np.zeros((count, 2 * cells_for(width)), self.stored)
        values = np.ascontiguousarray(values, np.float32)
        if self == FLOAT16:
            with np.errstate(over="ignore"):
                halves[:, :width] = values.astype(np.float16).view(self.stored)
        else:
            bits = values.view(np.uint32)
            nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
            halves[:, :width] = np.where(np.isnan(values), 0x7FC0, nearest_even)
        return halves.view(np.float32)

    def unpack(self, cells: Array, width: int) -> Array:
        """The halves in these contiguous cells, as float32."""
        halves = cells.view(self.stored)[:, :width]
        if self == FLOAT16:
            return halves.view(np.float16).astype(np.float32)
        return (halves.astype(np.uint32) << 16).view(np.float32)

    def round_by_chance(self, value: Any, noise: Any) -> Any:
        """One of the two halves next to a float32, given `noise` between -1/2 and 1/2.

        It is plain arithmetic, so that it becomes a part of any rule's kernel on any device.
        """
        # The greatest power of two within the value, by Rump's method (2009).
        # Unlike `minimum` and `maximum`, which test for NaN, each `where` is one instruction.
        size = abs(value)
        scaled = np.where(size < _LARGEST_ROUNDED, size, _LARGEST_ROUNDED) * (2.0**23 + 1)
        power = scaled - scaled * (1 - 2.0**-24)
        gap = power * 2.0**-self.fraction_bits
        gap = np.where(gap > self.least_gap, gap, self.least_gap)
        # Beside this number, float32 itself moves in steps of `gap`.
        lever = gap * (1.5 * 2.0**23)
        return (value + noise * gap + lever) - lever


# Bfloat16 has smaller gaps than this, but they would need slow subnormal arithmetic.
BFLOAT16 = Half(np.uint16, fraction_bits=7, least_gap=2.0**-100)
FLOAT16 = Half(np.int16, fraction_bits=10, least_gap=2.0**-24)


def cells_for(width: int) -> int:
    return (width + 1) // 2


@functools.cache
def noise_for(width: int) -> Array:
    """A column in which a row's noise may start at any of the first NOISE_LEVELS places."""
    levels = np.arange(NOISE_LEVELS + width) * _NOISE_STRIDE % NOISE_LEVELS
    return ((levels + 0.5) / NOISE_LEVELS - 0.5).astype(np.float32)[:, None]


def noise_salt(seed: int, step: int) -> int:
    """What IDs are mixed with before they are hashed to the place of their noise."""
    return (seed + step * int(GOLDEN)) % 2**63
