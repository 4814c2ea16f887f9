"""Memory for a table's rows and index, which grows without holding them twice."""

import contextlib
import ctypes
import mmap
import os
import signal
import threading
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import LINE_BYTES
from manyhot.kernels.cpu import growth, index
from manyhot.kernels.cpu.index import SLOT
from manyhot.table.folder import StorageFolder

_HUGE_PAGE = 2 << 20
_MAX_PADDING = 16
_BYTES_PER_DRAIN = 16 << 20
# Linux's flag for a private map that may exceed memory. Python names it only from 3.13 on.
_MAP_NORESERVE = 0x4000


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end of a change that would lose rows if it were left half done."""
    handler = signal.getsignal(signal.SIGINT)
    # Python runs handlers on the main thread alone.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


class RowStorage:
    """A matrix that can grow, zeros at first. `resize` replaces `array`, so keep no view of it."""

    def __init__(self, width: int, dtype: DTypeLike, capacity: int = 0) -> None:
        self.dtype = np.dtype(dtype)
        size = width * self.dtype.itemsize
        # Rows start on cache lines unless the padding would cost more than it saves.
        padding = -size % (LINE_BYTES if size >= LINE_BYTES else 1 << (size - 1).bit_length())
        self.row_bytes = size + (padding if padding <= _MAX_PADDING else 0)
        self._memory = self._new_memory(self._bytes_for(capacity))
        self.array = self._view()

    @uninterrupted()
    def resize(self, capacity: int) -> None:
        """Make room for at least `capacity` rows, and return any more to the system."""
        size = self._bytes_for(capacity)
        del self.array
        try:
            self._resize_memory(size)
        finally:
            self.array = self._view()

    def drain(self, count: int) -> Iterator[slice]:
        """The first `count` rows in pieces. Each is freed once the caller asks for the next."""
        # A multiple of the page size, so that each piece starts on a page.
        step = max(_BYTES_PER_DRAIN // self.row_bytes // mmap.PAGESIZE, 1) * mmap.PAGESIZE
        for start in range(0, count, step):
            yield slice(start, min(start + step, count))
            self._memory.madvise(mmap.MADV_DONTNEED, start * self.row_bytes, step * self.row_bytes)

    def _new_memory(self, size: int) -> mmap.mmap:
        return _map(size)

    def _resize_memory(self, size: int) -> None:
        try:
            self._memory.resize(size)
            _prefer_huge_pages(self._memory)
        except (BufferError, SystemError, AttributeError):
            # A view is still alive, or the system cannot remap (macOS). From Python 3.15 on,
            # such a system has no `resize` at all.
            self._move(size)
        except OSError as error:
            raise MemoryError(f"no memory for a table of {size:,} bytes") from error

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


class FileStorage(RowStorage):
    """Rows in a mapped file, of which the system keeps in memory what it has room for."""

    def __init__(self, width: int, dtype: DTypeLike, capacity: int, folder: StorageFolder) -> None:
        self._folder = folder
        self._file = folder.new_file()
        self._is_forked = False
        weakref.finalize(self, self._file.close)
        super().__init__(width, dtype, capacity)
        _file_storages.add(self)

    def detach_from_parent(self) -> None:
        """Keep a forked process's writes to itself, as they would be with rows in memory."""
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        self._memory = mmap.mmap(self._file.fileno(), len(self._memory), flags)
        self._is_forked = True
        self.array = self._view()

    def _new_memory(self, size: int) -> mmap.mmap:
        self._folder.make_room(self._file, size)
        memory = mmap.mmap(self._file.fileno(), size)
        # Reading ahead of a scattered row would only push others out.
        memory.madvise(mmap.MADV_RANDOM)
        return memory

    def _resize_memory(self, size: int) -> None:
        if self._is_forked:
            self._move(size)
            return
        self._memory = self._new_memory(size)
        self._file.truncate(size)


class SlotStorage:
    """The memory of an index. `resize` replaces `slots`, so keep no view of it.

    It grows in place, since fresh memory costs the system more than moving the slots costs, and
    a copy would double the peak.
    """

    def __init__(self, length: int) -> None:
        self._memory = RowStorage(1, np.uint8, length * SLOT.itemsize)
        self.slots = self._view(length)

    @uninterrupted()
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


def storage_for(
    width: int, dtype: DTypeLike, capacity: int, folder: StorageFolder | None
) -> RowStorage:
    if folder is None:
        return RowStorage(width, dtype, capacity)
    return FileStorage(width, dtype, capacity, folder)


def _detach_all() -> None:
    for storage in _file_storages:
        storage.detach_from_parent()
    _file_storages.clear()


_file_storages: weakref.WeakSet[FileStorage] = weakref.WeakSet()
os.register_at_fork(after_in_child=_detach_all)


def zeros(length: int, dtype: DTypeLike) -> Array:
    """Like `np.zeros`, but a large array goes back to the system as soon as it is dropped."""
    size = length * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE:
        return np.zeros(length, dtype)
    # Only a whole number of huge pages is aligned to them, and small pages fault in far slower.
    return np.frombuffer(_map(size + -size % _HUGE_PAGE), dtype, length)


def aligned(length: int, width: int, dtype: np.dtype) -> Array:
    """Like `np.empty`, for a matrix that starts on a cache line."""
    raw = np.empty(length * width * dtype.itemsize + LINE_BYTES, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % LINE_BYTES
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
