"""Streams of bytes: join them, and read one from its start more than once."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import Any


def read_fully(stream: Any, buffer: memoryview) -> int:
    """Fill `buffer`, unless the stream ends first. Returns the bytes read."""
    size = 0
    while size < len(buffer) and (more := stream.readinto(buffer[size:])):
        size += more
    return size


class Joined(io.RawIOBase):
    """Blocks of bytes, and then perhaps the rest of a stream, as one stream."""

    def __init__(self, blocks: Iterable[bytes], rest: Any = None) -> None:
        self._blocks = filter(None, blocks)
        self._block = io.BytesIO()
        self._rest = io.BytesIO() if rest is None else rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._block.readinto(buffer):
            return size
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer) or int(self._rest.readinto(buffer))


class Limited(io.RawIOBase):
    """The next `length` bytes of a stream."""

    def __init__(self, stream: Any, length: int) -> None:
        self._stream = stream
        self._left = length

    def readinto(self, buffer: Any) -> int:
        size = int(self._stream.readinto(buffer[: self._left]))
        self._left -= size
        return size


class Recording:
    """A stream, and a nameless file with as much of it as may be wanted again."""

    def __init__(self, stream: io.RawIOBase) -> None:
        self._stream = stream
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._length = 0
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def read_into(self, buffer: memoryview, position: int, *, keep: bool) -> int:
        """Once a reader has gone past the recording without `keep`, no other can follow it."""
        with self._lock:
            if position < self._length:
                return os.preadv(self._file.fileno(), [buffer], position)
            size = self._stream.readinto(buffer) or 0
            if keep:
                self._file.write(buffer[:size])
                self._file.flush()
                self._length += size
            return size


class Playback(io.RawIOBase):
    """One reader of a recording, from the start."""

    def __init__(self, recording: Recording, *, keep: bool) -> None:
        self._recording = recording
        self._keep = keep
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._recording.read_into(memoryview(buffer), self._position, keep=self._keep)
        self._position += size
        return size
