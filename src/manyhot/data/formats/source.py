"""Open a file or a stream as plain bytes, whatever it was compressed with."""

import bz2
import contextlib
import copy
import gzip
import io
import lzma
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from manyhot.data.formats.streams import Joined, Playback, Recording
from manyhot.errors import InputError

STANDARD_INPUT = "-"
_MAGIC_LENGTH = 10


class Source:
    """One input, named by its path or by `-`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.name = "standard input" if self.path == STANDARD_INPUT else self.path
        try:
            status = os.fstat(0) if self.path == STANDARD_INPUT else os.stat(self.path)  # noqa: PTH116
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
        # A stream can be read only once, and its size is unknown.
        self.is_stream = self.path == STANDARD_INPUT or not stat.S_ISREG(status.st_mode)
        self.size = 0 if self.is_stream else status.st_size
        self._status = status
        self._file: IO[bytes] | None = None
        self._recording: Recording | None = None
        self._keeps_recording = False

    def is_file(self, path: Path) -> bool:
        return os.path.samestat(self._status, path.stat())

    def repeatable(self) -> "Source":
        """A reader of the same bytes that leaves them there for others."""
        if self.is_stream and self._recording is None:
            self._recording = Recording(self._open_file())
        other = copy.copy(self)
        other._keeps_recording = True
        return other

    @property
    def share_read(self) -> float:
        return self._file.tell() / self.size if self._file and self.size else 0.0

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[bytes, IO[bytes]]]:
        """The first bytes of the content, and all of it. A fault in reading names the file."""
        try:
            with contextlib.ExitStack() as stack:
                self._file = stack.enter_context(self._open_raw())
                magic, content = _peek(self._file, rewind=not self.is_stream)
                if (unpacked := self._unpack(magic, content)) is not None:
                    magic, content = _peek(stack.enter_context(unpacked), rewind=False)
                yield magic, content
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if reason := getattr(error, "strerror", None):
                raise InputError(f"cannot read {self.name}: {reason}") from None
            raise InputError(f"{self.name} is truncated or damaged: {error}") from None
        finally:
            self._file = None

    def _open_raw(self) -> IO[bytes]:
        if self._recording is None:
            return io.BufferedReader(self._open_file())
        return io.BufferedReader(Playback(self._recording, keep=self._keeps_recording))

    def _open_file(self) -> io.FileIO:
        if self.path == STANDARD_INPUT:
            return io.FileIO(0, closefd=False)
        try:
            return io.FileIO(self.path)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None

    def _unpack(self, magic: bytes, content: IO[bytes]) -> Any:
        if magic.startswith(b"\x1f\x8b"):
            return gzip.open(content)
        if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
            return bz2.open(content)
        if magic.startswith(b"\xfd7zXZ\x00"):
            return lzma.open(content)
        if codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(magic[:4]):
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


def find_sources(path: str | os.PathLike[str]) -> list[Source]:
    """A folder stands for the files in and below it, with part-2 before part-10.

    Hadoop's rule leaves out markers and checksums: names that start with a dot or an underscore.
    """
    if os.fspath(path) == STANDARD_INPUT or not os.path.isdir(path):  # noqa: PTH112
        return [Source(path)]
    if not (parts := [source for source in map(Source, _parts(Path(path))) if source.size]):
        raise InputError(f"the folder {path} holds no files with rows")
    return parts


def _parts(folder: Path) -> Iterator[Path]:
    def natural(path: Path) -> list[str]:
        return [piece.zfill(20) for piece in re.split(r"(\d+)", path.name)]

    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "_"))]
    if any(path.suffix == ".safetensors" for path in paths):
        return  # A model saved among its own logs.
    for path in sorted(paths, key=natural):
        yield from _parts(path) if path.is_dir() else [path]


def _peek(content: IO[bytes], *, rewind: bool) -> tuple[bytes, Any]:
    magic = content.read(_MAGIC_LENGTH)
    if not rewind:
        # `peek` would not do: a pipe may give fewer bytes.
        return magic, io.BufferedReader(Joined([magic], content))
    content.seek(0)
    return magic, content
