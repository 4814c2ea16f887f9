"""Keep the readers and writers of a folder out of each other's way.

The locks are on files, since a folder's own lock does not reach other hosts over NFS. Writers take
turns by a file that exists only meanwhile. Readers lock the manifest, which needs no right to
write. Where a file system has no locks, both go on without: a save is atomic all the same.
"""

import contextlib
import errno
import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from manyhot.checkpoint.manifest import MANIFEST
from manyhot.errors import CheckpointError
from manyhot.wording import printable

_CLAIM = ".manyhot-lock"
# How file systems say that they lack an operation: Lustre, NFS without its lock daemon, FUSE.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}

_log = logging.getLogger(__name__)


class _Claims(threading.local):
    def __init__(self) -> None:
        self.folders: set[Path] = set()


_own = _Claims()


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Be the only writer of a folder, after waiting for any other. A thread may nest its claims.

    A folder that has to be made for this is removed again if nothing is saved in it.
    """
    folder = directory.resolve()
    if folder in _own.folders:
        yield
        return
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, _claim(folder, directory))
        except OSError as error:
            raise CheckpointError(f"cannot save to {directory}: {error.strerror}") from None
        for path in reversed(missing):
            stack.callback(_remove_if_empty, path)
        stack.callback((folder / _CLAIM).unlink, missing_ok=True)
        _own.folders.add(folder)
        stack.callback(_own.folders.remove, folder)
        yield


@contextlib.contextmanager
def manifest_locked(directory: Path, mode: int) -> Iterator[None]:
    """Readers share the lock, and a save holds it alone while it replaces the manifest."""
    path = directory / MANIFEST
    with contextlib.ExitStack() as stack:
        while path.exists():
            descriptor = _open(path, mode)
            stack.callback(os.close, descriptor)
            _lock(descriptor, mode)
            if _is_still_there(descriptor, path):
                break
            stack.close()
        yield


def _claim(folder: Path, name: Path) -> int:
    """The descriptor that holds the lock."""
    path = folder / _CLAIM
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            descriptor = _open(path, fcntl.LOCK_EX, os.O_CREAT)
            stack.callback(os.close, descriptor)
            try:
                if not _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    message = "%s cannot be locked, so no other run may save to it meanwhile"
                    _log.warning(message, printable(str(name)))
            except BlockingIOError:
                _log.warning("waiting for another run that saves to %s", printable(str(name)))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if _is_still_there(descriptor, path):
                stack.pop_all()
                return descriptor


def _lock(descriptor: int, mode: int) -> bool:
    """Whether the file system has locks."""
    try:
        fcntl.flock(descriptor, mode)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def _open(path: Path, mode: int, flags: int = 0) -> int:
    """NFS gives an exclusive lock only to a writer. Other file systems give it to any reader."""
    is_read_only = path.exists() and not os.access(path, os.W_OK)
    for_writing = mode == fcntl.LOCK_EX and not is_read_only
    return os.open(path, flags | (os.O_RDWR if for_writing else os.O_RDONLY), 0o666)


def _is_still_there(descriptor: int, path: Path) -> bool:
    """Whoever held the lock before may have removed or replaced the file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
