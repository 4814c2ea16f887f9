"""Whether arrays share memory, judged from addresses alone, so on any device."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array

# The exact question is NP-hard. Views made by slicing are settled in a few steps.
_MOST_WORK = 100_000


class Region(NamedTuple):
    """Where an array lies. Its strides count elements and are never negative."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def moving_axes(self) -> list[tuple[int, int]]:
        return [
            (step, size) for step, size in zip(self.strides, self.shape, strict=True) if size > 1
        ]


def overlaps_itself(region: Region) -> bool:
    """Whether two elements may lie at one address, as after `expand` or `unfold`."""
    reach = 0
    for step, size in sorted(region.moving_axes()):
        if step <= reach:
            return 0 not in region.shape
        reach += step * (size - 1)
    return False


def overlap(first: Region, second: Region) -> bool:
    """Whether the two may share a byte."""
    try:
        return bool(np.shares_memory(_stand_in(first), _stand_in(second), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def coincide(first: Region, second: Region) -> bool:
    """Whether the two have the same elements in the same places."""
    alike = first._replace(strides=()) == second._replace(strides=())
    return alike and first.moving_axes() == second.moving_axes()


def _stand_in(region: Region) -> Array:
    """An array at that address, which must never be read."""
    interface = {
        "data": (region.address, True),
        "shape": region.shape,
        "strides": tuple(step * region.itemsize for step in region.strides),
        "typestr": f"|V{region.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
