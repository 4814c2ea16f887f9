"""Files in object stores and on HDFS, through PyArrow's file systems and their credentials."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any
from urllib.parse import quote

from manyhot.data.formats.source import Source
from manyhot.errors import InputError

SCHEMES = ("s3", "gs", "gcs", "hdfs", "viewfs", "file")
_URL = re.compile(
    # A secret key may hold slashes, but a port is no secret, though an @ may follow in the path.
    r"(?P<scheme>[a-z][a-z0-9]+)://(?P<login>[^/:]*:(?!\d{1,5}/)[^@]*@|[^/@]*@)?(?P<host>[^/?]*)"
    r"(?P<path>[^?]*)(?P<query>\?.*)?",
    re.DOTALL,
)
# Hadoop has names of its own for S3.
_OTHER_NAMES = {"s3a": "s3", "s3n": "s3"}
# Each read is a request, whose wait would take longer than a small one's bytes.
_BUFFER_BYTES = 8 << 20


def is_url(path: str) -> bool:
    return _URL.fullmatch(path) is not None


@dataclass(frozen=True)
class RemotePath:
    """A file or a folder, with the little of `pathlib` that listing one takes.

    Attributes:
        root: the start of its URL, without any password.
        info: what the file system knows of it, unless it is a `parent`.
    """

    system: Any
    root: str
    path: str
    info: Any = None

    @staticmethod
    def of(url: str) -> "RemotePath":
        import pyarrow.fs  # Slow to import, and local text does without it.

        found = _URL.fullmatch(url)
        assert found is not None
        scheme, login, host, path, query = found.groups("")
        name = f"{scheme}://{host}{path}"
        if _OTHER_NAMES.get(scheme, scheme) not in SCHEMES:
            raise InputError(
                f"cannot read {name}: URLs start with s3://, gs:// or hdfs://; "
                "pipe any other in, and name - as the file"
            )
        # The path is kept out of this, since a key may hold what a URL may not.
        login = quote(login, safe=":@%")
        address = f"{_OTHER_NAMES.get(scheme, scheme)}://{login}{host}/{query}"
        try:
            system, bucket = pyarrow.fs.FileSystem.from_uri(address)
            bucket = bucket.strip("/")
            info = system.get_file_info((bucket + path).rstrip("/") or "/")
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"cannot read {name}: {error}".replace(address, name)) from None
        if info.type == pyarrow.fs.FileType.NotFound:
            raise InputError(f"cannot read {name}: No such file or directory")
        return RemotePath(system, f"{scheme}://{'' if bucket else host}", info.path, info)

    def __str__(self) -> str:
        return self.root + self.path

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.path.split("/"))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> "RemotePath":
        return replace(self, path=self.path.rpartition("/")[0], info=None)

    def is_dir(self) -> bool:
        return self.info is None or not self.info.is_file

    def iterdir(self) -> Iterator["RemotePath"]:
        import pyarrow.fs

        if self.path:  # Above a bucket stand only other buckets.
            for info in self.system.get_file_info(pyarrow.fs.FileSelector(self.path)):
                yield replace(self, path=info.path, info=info)

    def source(self) -> Source:
        return RemoteFile(self)


class RemoteFile(Source):
    is_remote = True

    def __init__(self, place: RemotePath) -> None:
        super().__init__(str(place), place.info.size, place.info.mtime_ns or 0)
        self._place = place

    def open_bytes(self) -> IO[bytes]:
        return io.BufferedReader(_Raw(self.open_for_arrow()), _BUFFER_BYTES)

    def open_for_arrow(self) -> Any:
        return self._place.system.open_input_file(self._place.path)


class _Raw(io.RawIOBase):
    """One of Arrow's files as one of Python's."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(position, whence))

    def readinto(self, buffer: Any) -> int:
        return int(self._file.readinto(buffer))

    def close(self) -> None:
        self._file.close()
        super().close()
