"""Files in object stores and on HDFS, through PyArrow's file systems and their credentials."""

import contextlib
import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO, Any
from urllib.parse import quote

import pyarrow.fs

from manyhot.data.formats.listing import Listing
from manyhot.data.formats.source import Source
from manyhot.data.formats.streams import ReadAhead
from manyhot.data.formats.text import BLOCK_BYTES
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
# Each fetch is a request, whose wait would take longer than a small one's bytes. The least holds a
# rank's block of text with the end of its last record.
_LEAST_FETCHED = BLOCK_BYTES + (1 << 17)
_MOST_FETCHED = 8 * _LEAST_FETCHED
# What S3 and Google's store call the tag that changes with an object's content.
_CONTENT_TAGS = ("ETag", "generation")


@dataclass(frozen=True)
class RemotePath:
    """A `Place` in a store. Most have no folders, but only keys with slashes in them.

    Attributes:
        root: the start of its URL, without any password.
        is_folder: whether its URL says so, by a last slash.
    """

    system: Any
    root: str
    path: str
    is_folder: bool = False

    @staticmethod
    def of(url: str) -> "RemotePath":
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
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"cannot read {name}: {error}".replace(address, name)) from None
        bucket = bucket.strip("/")
        root = f"{scheme}://{'' if bucket else host}"
        return RemotePath(system, root, (bucket + path).rstrip("/") or "/", path.endswith("/"))

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.path.split("/"))

    @property
    def parent(self) -> "RemotePath":
        return replace(self, path=self.path.rpartition("/")[0])

    def content(self) -> Source | Listing:
        name = self.root + self.path
        try:
            info = self.system.get_file_info(self.path)
            if info.type == pyarrow.fs.FileType.NotFound:
                raise InputError(f"cannot read {name}: No such file or directory")
            if info.is_file and info.size and not self.is_folder:
                return RemoteFile(self.system, self.root, info)
            # Some writers mark a folder with an empty object of its name.
            listing = self._listed(self.path)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"cannot read {name}: {error}") from None
        if info.is_file and not listing.names:
            return RemoteFile(self.system, self.root, info)
        return listing

    def glance(self, folders: dict[str, bool]) -> Listing:
        """It asks for each name, since the whole listing of a table may take minutes."""
        listing = Listing(self.root + self.path)

        def look_for(name: str) -> None:
            path = f"{self.path}/{name}"
            with contextlib.suppress(OSError):  # The user may read one partition alone.
                if self.system.get_file_info(path).type == pyarrow.fs.FileType.Directory:
                    listing.folders[name] = self._listed(path) if folders[name] else Listing(path)

        if self.path:  # Above a bucket stand only other buckets.
            with ThreadPoolExecutor(len(folders)) as pool:
                list(pool.map(look_for, folders))
        return listing

    def _listed(self, path: str) -> Listing:
        """By one recursive listing. In any other, Google's store shows only marked folders."""
        top = Listing(self.root + path)
        selector = pyarrow.fs.FileSelector(path, allow_not_found=True, recursive=True)
        for info in self.system.get_file_info(selector):
            names = info.path.removeprefix(path.rstrip("/") + "/").split("/")
            folder = top
            for name in names[:-1] if info.is_file else names:
                folder = folder.folders.setdefault(name, Listing(f"{folder.name}/{name}"))
            if info.is_file:
                folder.files[names[-1]] = RemoteFile(self.system, self.root, info)
        return top


class RemoteFile(Source):
    """An object, which must stay the same through all readings of it.

    Arrow asks S3 for each range without naming a version, so a replaced object would be spliced
    to its successor. Its size and tag are therefore asked for again after each fetch. Of Google's
    store it names the version, so there a fetch fails instead.
    """

    is_remote = True

    def __init__(self, system: Any, root: str, info: Any) -> None:
        super().__init__(root + info.path, info.size, info.mtime_ns or 0)
        self._system = system
        self._path = info.path
        self._is_googles = system.type_name == "gcs"
        self._first_tags: dict[str, bytes | None] = {}  # Its copies share this.

    def open_bytes(self) -> IO[bytes]:
        ranges = ReadAhead(self.open_unbuffered(), _LEAST_FETCHED, _MOST_FETCHED)
        return io.BufferedReader(ranges)

    def open_unbuffered(self) -> io.RawIOBase:
        return _Ranges(self, self._open())

    @contextlib.contextmanager
    def open_for_arrow(self) -> Iterator[Any]:
        with self._open() as file, self.staying_the_same():
            yield file

    @contextlib.contextmanager
    def staying_the_same(self) -> Iterator[None]:
        """A change is also the cause to name for any fault in what was read meanwhile."""
        try:
            yield
        except Exception:
            self._open().close()
            raise
        if not self._is_googles:
            self._open().close()

    def _open(self) -> Any:
        try:
            file = self._system.open_input_file(self._path)
        except pyarrow.ArrowException as error:  # Such as for a key with // in it.
            raise InputError(f"cannot read {self.name}: {error}") from None
        if file.closed:
            # That is all that Arrow shows if Google's store refuses the bytes. A stream says why.
            self._system.open_input_stream(self._path, compression=None).read(1)
            raise InputError(f"cannot read {self.name}: the store refused to send it")
        metadata = file.metadata()
        if self._is_googles and metadata.get("Content-Encoding") == b"gzip":
            raise InputError(
                f"{self.name} has Content-Encoding: gzip, so the store would send other bytes "
                "than it lists; clear that setting, and it is read as a gzip file"
            )
        tags = {name: metadata.get(name) for name in _CONTENT_TAGS}
        first_tags = {name: self._first_tags.setdefault(name, tag) for name, tag in tags.items()}
        if file.size() != self.size or tags != first_tags:
            raise InputError(f"{self.name} was replaced while it was read; run this again")
        return file


class _Ranges(io.RawIOBase):
    """One of Arrow's files as one of Python's. Each read is one request.

    It keeps the position itself: a store's own file cannot seek past its end, and Google's can
    neither tell nor read there.
    """

    def __init__(self, source: RemoteFile, file: Any) -> None:
        self._source = source
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._source.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._source.size - self._position, 0)
        wanted = left if size < 0 else min(size, left)
        if not wanted:
            return b""
        with self._source.staying_the_same():
            found: bytes = self._file.read_at(wanted, self._position)
            if not found:
                raise EOFError(f"the store sent nothing from byte {self._position:,} on")
        self._position += len(found)
        return found

    def close(self) -> None:
        self._file.close()
        super().close()
