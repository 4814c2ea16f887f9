"""Lay columns out as cells of text."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.values import write_integer
from manyhot.kernels.compiler.jit import kernel

MAX_INTEGER_LENGTH = 20


@kernel
def spell_integers(values: Array, text: Array, offsets: Array) -> None:
    """Several times as fast as Arrow's cast."""
    at = offsets[0] = 0
    for row in range(len(values)):
        at = offsets[row + 1] = write_integer(values[row], text, at)


@kernel
def write_spans(edges: Array, present: Array, spans: Array) -> None:
    """Each row of `edges` has the offsets of one column. An absent cell is made empty."""
    for first in range(0, len(spans), 16):
        for column in range(len(edges)):
            for place in range(first, min(first + 16, len(spans))):
                row = np.uint64(place)
                spans[row, column, 0] = edges[column, row]
                spans[row, column, 1] = edges[column, row + np.uint64(present[column, row])]
