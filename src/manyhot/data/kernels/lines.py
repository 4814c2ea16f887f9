"""What the formats that name their columns on every line share."""

from collections.abc import Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline
from manyhot.kernels.compiler.simd import bitmask, load, lowest_bit

UNKNOWN = -1


def name_table(ids: Sequence[int], columns: Sequence[int]) -> Array:
    """An open-addressed table from the ID of a name to its column."""
    table = np.full((4 << len(ids).bit_length(), 2), UNKNOWN, np.int64)
    for id_, column in zip(ids, columns, strict=True):
        place = id_ % len(table)
        while table[place, 1] != UNKNOWN:
            place = (place + 1) % len(table)
        table[place] = id_, column
    return table


@inline
def column_of(id_: np.uint64, names: Array) -> int:
    """What a `name_table` has for an ID, or UNKNOWN."""
    mask = np.uint64(len(names) - 1)
    place = id_ & mask
    while names[place, 1] != UNKNOWN and names[place, 0] != np.int64(id_):
        place = (place + np.uint64(1)) & mask
    return int(names[place, 1])


@inline
def find(text: Array, position: int, end: int, first: int, second: int) -> int:
    """The place of the next of two bytes, or `end`."""
    while position < end:
        window = load(text, position, 32)
        found = np.uint64(bitmask((window == np.uint8(first)) | (window == np.uint8(second))))
        if found:
            return min(position + lowest_bit(found), end)
        position += 32
    return end


@inline
def copy(text: Array, start: int, end: int, to: int) -> int:
    """Returns the end of the copy."""
    for position in range(start, end):
        text[np.uint64(to + position - start)] = text[np.uint64(position)]
    return to + end - start
