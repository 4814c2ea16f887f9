"""Arrays whose memory is used again once nothing refers to them.

The system clears each fresh page when it is first touched, which costs more than parsing the
text that fills it.
"""

import math
import mmap
import weakref
from collections import defaultdict, deque

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array

# The allocator keeps smaller blocks itself, and larger ones are too rare to keep.
_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 25
# Of each size. No more are ever made than were once in use together.
_MOST_FREE = 64

_free: defaultdict[int, deque[mmap.mmap]] = defaultdict(lambda: deque(maxlen=_MOST_FREE))


def recycled(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Like `np.empty`. The array, and any view of it, may be kept for any time."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if not _LEAST_BYTES <= size <= _MOST_BYTES:
        return np.empty(shape, dtype)
    size = 1 << (size - 1).bit_length()
    free = _free[size]
    try:
        memory = free.pop()
    except IndexError:
        # NumPy would ask for huge pages, and a buffer is mostly spare room that is never touched.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # This array is the base of all its views, and so outlives them.
    lease = np.frombuffer(memory, dtype, count)
    weakref.finalize(lease, free.append, memory).atexit = False
    return lease.reshape(shape)


def release_buffers() -> None:
    """Give the free memory back. What is in use follows when the last of it is dropped."""
    while _free:
        _free.popitem()[1].clear()
