"""The memory of an index, which grows in place.

Fresh memory costs the system more than moving the slots costs, and a copy would double the peak.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu import growth, index
from manyhot.kernels.cpu.index import SLOT
from manyhot.table.cpu.storage import RowStorage, zeros


class SlotStorage:
    """`resize` replaces `slots`, so keep no view of it."""

    def __init__(self, length: int) -> None:
        self._memory = RowStorage(1, np.uint8, length * SLOT.itemsize)
        self.slots = self._view(length)

    def resize(self, length: int) -> None:
        old_length = len(self.slots)
        if length < old_length:
            smaller = SlotStorage(length)
            index.place_all(self.slots, smaller.slots)
            self._memory, self.slots = smaller._memory, smaller.slots
            return
        pieces = zeros(old_length, SLOT), zeros(old_length, SLOT)
        vacant = growth.all_vacant(length)
        del self.slots
        try:
            self._memory.resize(length * SLOT.itemsize)
        except MemoryError:
            self.slots = self._view(old_length)
            raise
        self.slots = self._view(length)
        growth.spread(self.slots, old_length, vacant, *pieces)

    def _view(self, length: int) -> Array:
        return self._memory.array[: length * SLOT.itemsize, 0].view(SLOT)
