"""Lay columns out as cells of text."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.values import write_integer
from manyhot.data.kernels.words import BOTH_HALVES, load_word, store_word
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import lowest_bit

MAX_INTEGER_LENGTH = 20
_ZEROS = np.uint64(0x3030303030303030)
_LEAST_OF_NINE_DIGITS = np.uint64(10**8)
# A cache line of offsets from each column at a time.
_ROWS_AT_ONCE = 16


@inline
def _eight_digits(value: np.uint64) -> np.uint64:
    """A digit in each byte, the first one lowest. Halves split into quarters, then into bytes."""
    high = value // np.uint64(10_000)
    halves = high | (value - high * np.uint64(10_000)) << np.uint64(32)
    high = (halves * np.uint64(10_486) >> np.uint64(20)) & np.uint64(0x0000007F0000007F)
    quarters = high | (halves - high * np.uint64(100)) << np.uint64(16)
    high = (quarters * np.uint64(103) >> np.uint64(10)) & np.uint64(0x000F000F000F000F)
    return high | (quarters - high * np.uint64(10)) << np.uint64(8)


@kernel
def spell_integers(
    values: Array, present: Array, first_bit: int, text: Array, offsets: Array
) -> None:
    """Several times as fast as Arrow's cast. A value whose bit in `present` is 0 has no text."""
    at = offsets[0] = 0
    for row in range(len(values)):
        bit = np.uint64(first_bit + row)
        is_present = np.int64(present[bit >> np.uint64(3)] >> (bit & np.uint64(7))) & 1
        value = values[row] * is_present
        if np.uint64(value) < _LEAST_OF_NINE_DIGITS:
            digits = _eight_digits(np.uint64(value))
            zeros = lowest_bit(digits | np.uint64(1 << 56)) >> 3
            store_word(text, at, (digits + _ZEROS) >> np.uint64(8 * zeros))
            at += (8 - zeros) * is_present
        else:
            at = write_integer(value, text, at)
        offsets[row + 1] = at


@kernel
def write_spans(edges: Array, shifts: Array, spans: Array) -> None:
    """Each row of `edges` has the offsets of one column, whose text has moved by its shift."""
    rows, width = spans.shape[:2]
    for first in range(0, rows, _ROWS_AT_ONCE):
        for column in range(width):
            shift = np.uint64(shifts[column]) * BOTH_HALVES
            for row in range(first, min(first + _ROWS_AT_ONCE, rows)):
                span = load_word(edges, column * (rows + 1) + row)
                store_word(spans, 2 * (row * width + column), span + shift)
