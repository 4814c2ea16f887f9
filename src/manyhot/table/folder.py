"""A folder on disk for the rows of tables that exceed memory."""

import fcntl
import gc
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO


class StorageFolder:
    """Scratch space, held by one layer of each rank for as long as this object lives.

    Its files have no names, so they go with their process however that ends.
    """

    def __init__(self, path: str | os.PathLike[str], rank: int) -> None:
        self.path = Path(path).absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.path / f"manyhot-rank-{rank}.lock", os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, lock)
        if not _took(lock):
            # A model that the program has dropped may linger in a cycle.
            gc.collect()
            if not _took(lock):
                raise RuntimeError(f"the storage folder {self.path} is in use by another table")

    def new_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.path)

    def make_room(self, file: IO[bytes], size: int) -> None:
        """Take the disk's blocks now, since a mapped write that finds none kills the process."""
        before = os.fstat(file.fileno()).st_size
        try:
            if size > before:
                os.posix_fallocate(file.fileno(), before, size - before)
        except OSError as error:
            os.ftruncate(file.fileno(), before)
            message = f"the storage folder has no room for {size:,} bytes of rows: {error.strerror}"
            raise OSError(error.errno, message, str(self.path)) from None


def _took(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
