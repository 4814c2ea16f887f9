"""Memory for rows that grows without holding them twice."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_MAX_PADDING = 16
_BYTES_PER_DRAIN = 16 << 20


class RowStorage:
    """A matrix that can grow, zeros at first. `resize` replaces `array`, so keep no view of it."""

    def __init__(self, width: int, dtype: DTypeLike, capacity: int = 0) -> None:
        self.dtype = np.dtype(dtype)
        size = width * self.dtype.itemsize
        # Rows start on cache lines unless the padding would cost more than it saves.
        padding = -size % (_CACHE_LINE if size >= _CACHE_LINE else 1 << (size - 1).bit_length())
        self.row_bytes = size + (padding if padding <= _MAX_PADDING else 0)
        self._memory = _map(self._bytes_for(capacity))
        self.array = self._view()

    def resize(self, capacity: int) -> None:
        """Make room for at least `capacity` rows, and return any more to the system."""
        size = self._bytes_for(capacity)
        del self.array
        try:
            self._memory.resize(size)
            _prefer_huge_pages(self._memory)
        except (BufferError, SystemError):
            # A view is still alive, or the system cannot remap (macOS).
            self._move(size)
        except OSError as error:
            raise MemoryError(f"no memory for a table of {size:,} bytes") from error
        finally:
            self.array = self._view()

    def drain(self, count: int) -> Iterator[slice]:
        """The first `count` rows in pieces. Each is freed once the caller asks for the next."""
        # A multiple of the page size, so that each piece starts on a page.
        step = max(_BYTES_PER_DRAIN // self.row_bytes // mmap.PAGESIZE, 1) * mmap.PAGESIZE
        for start in range(0, count, step):
            yield slice(start, min(start + step, count))
            self._memory.madvise(mmap.MADV_DONTNEED, start * self.row_bytes, step * self.row_bytes)

    def _move(self, size: int) -> None:
        old = self._memory
        new = _map(size)
        kept = min(size, len(old))
        for start in range(0, kept, _HUGE_PAGE):
            stop = min(start + _HUGE_PAGE, kept)
            new[start:stop] = old[start:stop]
            old.madvise(mmap.MADV_DONTNEED, start, stop - start)
        self._memory = new

    def _bytes_for(self, capacity: int) -> int:
        size = max(capacity, 1) * self.row_bytes
        return size + -size % (_HUGE_PAGE if size > _HUGE_PAGE else mmap.PAGESIZE)

    def _view(self) -> Array:
        stride = self.row_bytes // self.dtype.itemsize
        count = len(self._memory) // self.row_bytes * stride
        return np.frombuffer(self._memory, self.dtype, count).reshape(-1, stride)


def zeros(length: int, dtype: DTypeLike) -> Array:
    """Like `np.zeros`, but a large array goes back to the system as soon as it is dropped."""
    size = length * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE:
        return np.zeros(length, dtype)
    # Only a whole number of huge pages is aligned to them, and small pages fault in far slower.
    return np.frombuffer(_map(size + -size % _HUGE_PAGE), dtype, length)


def aligned(length: int, width: int, dtype: np.dtype) -> Array:
    """Like `np.empty`, for a matrix that starts on a cache line."""
    raw = np.empty(length * width * dtype.itemsize + _CACHE_LINE, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % _CACHE_LINE
    return np.ndarray((length, width), dtype, raw, offset)


def _map(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"no memory for a table of {size:,} bytes") from error
    _prefer_huge_pages(memory)
    return memory


def _prefer_huge_pages(memory: mmap.mmap) -> None:
    # Lookups are scattered, so with small pages nearly each one would miss the TLB too.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
