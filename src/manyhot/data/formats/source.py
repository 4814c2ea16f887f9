"""Open a file or a stream as plain bytes, whatever it was compressed with."""

import bz2
import contextlib
import copy
import functools
import io
import lzma
import math
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from isal import igzip, isal_zlib

from manyhot.data.formats.streams import Joined, Playback, Recording
from manyhot.errors import InputError

STANDARD_INPUT = "-"
_MAGIC_LENGTH = 10
# After its level, bzip2 goes on with a block, or with its end if it is empty.
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
# pzstd starts with a frame that a reader is to skip.
_ARROW_CODECS = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
_DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    isal_zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Content:
    """An open source, unpacked.

    Attributes:
        magic: its first bytes, which `stream` gives too.
        is_plain: whether it is a file that needed no unpacking, so that `stream` can seek.
    """

    source: "Source"
    magic: bytes
    stream: IO[bytes]
    is_plain: bool


class Source:
    """One input.

    Attributes:
        modified: when it was last changed, in nanoseconds.
        is_stream: whether it can be read only once. Its size is then unknown.
        folder_columns: the values that the names of its folders give to all its rows.
        offered_columns: those of them that a new model learns from.
        may_be_empty: whether it is one of several files, so that having no bytes is no fault.
    """

    is_remote = False

    def __init__(self, name: str, size: int, modified: int, *, is_stream: bool = False) -> None:
        self.name = name
        self.size = size
        self.modified = modified
        self.is_stream = is_stream
        self.folder_columns: Mapping[str, str] = {}
        self.offered_columns: Sequence[str] = ()
        self.may_be_empty = False
        self._file: IO[bytes] | None = None

    @functools.cached_property
    def address(self) -> str:
        """Where it lies, whatever it was called."""
        return self.name

    def open_bytes(self) -> IO[bytes]:
        """Its bytes as they are stored."""
        raise NotImplementedError

    def open_unbuffered(self) -> io.RawIOBase:
        """The same, for small reads that lie far apart."""
        raise NotImplementedError

    def open_for_arrow(self) -> Any:
        """The same, as the context of a file that Arrow reads with no help from Python."""
        raise NotImplementedError

    def is_file(self, path: Path) -> bool:
        return False

    def repeatable(self, most_bytes: int | None = None) -> "Source":
        """A reader of the same bytes that leaves them there for others.

        Of a stream it keeps up to `most_bytes`, and nothing once it has read more.
        """
        return copy.copy(self)

    @property
    def can_repeat(self) -> bool:
        """Whether a new reader would still get all its bytes."""
        return True

    @property
    def share_read(self) -> float:
        return self._file.tell() / self.size if self._file and self.size else 0.0

    @contextlib.contextmanager
    def open(self) -> Iterator[Content]:
        """A fault in reading the content names the file."""
        try:
            with contextlib.ExitStack() as stack:
                self._file = stack.enter_context(self.open_bytes())
                magic, stream = _peek(self._file, rewind=not self.is_stream)
                if (unpacked := self._unpack(magic, stream)) is not None:
                    magic, stream = _peek(stack.enter_context(unpacked), rewind=False)
                yield Content(self, magic, stream, unpacked is None and not self.is_stream)
        except _DAMAGE as error:
            if reason := getattr(error, "strerror", None):
                raise InputError(f"cannot read {self.name}: {reason}") from None
            damage = "could not be read, or is" if self.is_remote else "is truncated or"
            raise InputError(f"{self.name} {damage} damaged: {error}") from None
        finally:
            self._file = None

    def _unpack(self, magic: bytes, content: IO[bytes]) -> Any:
        if magic.startswith(b"\x1f\x8b"):
            return igzip.open(content)
        if _BZIP2.match(magic):
            return bz2.open(content)
        if magic.startswith(b"\xfd7zXZ\x00"):
            return lzma.open(content)
        if codec := _ARROW_CODECS.get(magic[:4]):
            import pyarrow  # Slow to import, and plain text does without it.

            return pyarrow.CompressedInputStream(content, codec)
        if magic.startswith(b"PK\x03\x04"):
            return self._only_member(content)
        return None

    def _only_member(self, content: IO[bytes]) -> IO[bytes]:
        if self.is_stream:
            raise InputError(f"{self.name} is a zip archive, which cannot stream; name the file")
        archive = zipfile.ZipFile(content)
        names = [name for name in archive.namelist() if not name.endswith("/")]
        names = [name for name in names if not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise InputError(
                f"{self.name} is a workbook or a zip archive of {len(names)} files; "
                "save it as CSV or unpack it"
            )
        try:
            return archive.open(names[0])
        except RuntimeError as error:
            raise InputError(f"cannot read {self.name}: {error}") from None


class LocalFile(Source):
    """A file, a pipe or a device, named by its path or by `-`."""

    def __init__(self, path: str) -> None:
        name = "standard input" if path == STANDARD_INPUT else path
        try:
            status = os.fstat(0) if path == STANDARD_INPUT else os.stat(path)  # noqa: PTH116
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from None
        is_stream = path == STANDARD_INPUT or not stat.S_ISREG(status.st_mode)
        size = 0 if is_stream else status.st_size
        super().__init__(name, size, status.st_mtime_ns, is_stream=is_stream)
        self._path = path
        self._status = status
        self._recording: Recording | None = None
        self._kept_bytes: float = 0

    @functools.cached_property
    def address(self) -> str:
        return self.name if self.is_stream else os.path.realpath(self._path)

    def open_bytes(self) -> IO[bytes]:
        if self._recording is None:
            return io.BufferedReader(self.open_unbuffered())
        return io.BufferedReader(Playback(self._recording, self._kept_bytes))

    def open_for_arrow(self) -> Any:
        import pyarrow

        return pyarrow.OSFile(os.fsencode(self._path))

    def is_file(self, path: Path) -> bool:
        return os.path.samestat(self._status, path.stat())

    def repeatable(self, most_bytes: int | None = None) -> Source:
        if self.is_stream and self._recording is None:
            self._recording = Recording(self.open_unbuffered())
        other = copy.copy(self)
        other._kept_bytes = math.inf if most_bytes is None else most_bytes
        return other

    @property
    def can_repeat(self) -> bool:
        return self._recording is None or self._recording.is_whole

    def open_unbuffered(self) -> io.FileIO:
        if self._path == STANDARD_INPUT:
            return io.FileIO(0, closefd=False)
        try:
            return io.FileIO(self._path)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None


def _peek(content: IO[bytes], *, rewind: bool) -> tuple[bytes, Any]:
    magic = content.read(_MAGIC_LENGTH)
    if not rewind:
        # `peek` would not do: a pipe may give fewer bytes.
        return magic, io.BufferedReader(Joined([magic], content))
    content.seek(0)
    return magic, content
