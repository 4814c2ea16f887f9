"""Streams of bytes: join them, read ahead in one, and read one from its start more than once."""

import errno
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


class ReadAhead(io.RawIOBase):
    """A file that is read in large pieces. They double for as long as its reader goes straight on.

    A buffer of one size would either make many requests for a whole file, or fetch most of the
    file for a reader that skips through it.
    """

    def __init__(self, file: io.RawIOBase, least: int, most: int) -> None:
        self._file = file
        self._least, self._most = least, most
        self._piece = b""
        self._piece_start = 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        within = self._position - self._piece_start
        if not 0 <= within < len(self._piece):
            doubled = 2 * len(self._piece) if within == len(self._piece) else 0
            self._file.seek(self._position)
            if not (piece := self._file.read(min(max(doubled, self._least), self._most))):
                return 0
            self._piece, self._piece_start, within = piece, self._position, 0
        part = memoryview(self._piece)[within : within + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._file.close()
        super().close()


class Recording:
    """A stream, and a nameless file with as much of it as may be wanted again.

    Attributes:
        is_whole: whether the file holds all that has been read of the stream.
    """

    def __init__(self, stream: io.RawIOBase) -> None:
        self._stream = stream
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._length = 0
        self.is_whole = True
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def read_into(self, buffer: memoryview, position: int, kept_bytes: float) -> int:
        """Once a reader has taken more than its `kept_bytes` from the stream, none can follow."""
        with self._lock:
            if position < self._length:
                if not self.is_whole:
                    raise OSError(errno.ESPIPE, "it is a stream that has been read already")
                return os.preadv(self._file.fileno(), [buffer], position)
            size = self._stream.readinto(buffer) or 0
            self._length += size
            if size and self._length > kept_bytes:
                self.is_whole = False
                self._file.close()
            elif self.is_whole:
                self._file.write(buffer[:size])
                self._file.flush()
            return size


class Playback(io.RawIOBase):
    """One reader of a recording, from the start."""

    def __init__(self, recording: Recording, kept_bytes: float) -> None:
        self._recording = recording
        self._kept_bytes = kept_bytes
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._recording.read_into(memoryview(buffer), self._position, self._kept_bytes)
        self._position += size
        return size
