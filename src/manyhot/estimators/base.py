"""What all estimators share: a folder to save to and load from, and a lock."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from manyhot.checkpoint.locks import claimed
from manyhot.checkpoint.manifest import MANIFEST, read_manifest
from manyhot.checkpoint.store import read_checkpoint
from manyhot.errors import CheckpointError


class SharedLock:
    """Lets many threads read, or one write. A writer waits only for the readers before it.

    `with` it is to read. A generator's context would take a reader longer than scoring a row.
    """

    def __init__(self) -> None:
        self._entering = threading.Lock()
        self._counting = threading.Lock()
        # Held while there is any reader. The last to leave releases it.
        self._in_use = threading.Lock()
        self._readers = 0

    def __enter__(self) -> None:
        with self._entering, self._counting:
            self._readers += 1
            if self._readers == 1:
                self._in_use.acquire()

    def __exit__(self, *_: object) -> None:
        with self._counting:
            self._readers -= 1
            if not self._readers:
                self._in_use.release()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._entering, self._in_use:
            yield


# Beside the estimators, since scikit-learn lets no prediction add an attribute.
_LOCKS: WeakKeyDictionary[object, SharedLock] = WeakKeyDictionary()


class FolderEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose model is saved in the folders that the command reads and writes."""

    # Only a loaded one has it: the folder, and the state by which its model is recognised.
    _loaded_from: tuple[Path, Any]

    def save(self, directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the folder that `manyhot train` would."""
        self._check_fitted()
        write, path = self._saver(), Path(directory)
        source = self._loaded_from[0] if hasattr(self, "_loaded_from") else None
        with self._lock, claimed(path):
            goes_back = source and (source / MANIFEST).exists() and path.samefile(source)
            if goes_back:
                self._check_folder_unchanged()
            write(path, overwrite=overwrite, source=source)
            if goes_back:
                self._loaded_from = path.absolute(), read_manifest(path)["state"]

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """Open what `save`, `manyhot train` or `manyhot export` wrote."""
        path = Path(directory)
        with read_checkpoint(path) as checkpoint:
            estimator = cls._opened(path)
        estimator._loaded_from = path.absolute(), checkpoint.state
        return estimator

    @classmethod
    def _opened(cls, path: Path) -> Self:
        """An estimator with the folder's model, and with the parameters that it was given."""
        raise NotImplementedError

    def _saver(self) -> Callable[..., object]:
        """What writes the model, given a path, `overwrite` and `source`."""
        raise NotImplementedError

    @property
    def _lock(self) -> SharedLock:
        """Keeps other threads off the model that `partial_fit` is changing."""
        return _LOCKS.get(self) or _LOCKS.setdefault(self, SharedLock())

    def _plain_values(self, names: Iterable[str]) -> dict[str, Any]:
        """Some parameters' values. The NumPy numbers that a search passes become Python's."""
        given = {name: getattr(self, name) for name in names}
        return {name: x.item() if isinstance(x, np.generic) else x for name, x in given.items()}

    def _check_folder_unchanged(self) -> None:
        """Refuse a folder that another run has replaced. Going on or saving would lose its work."""
        path, identity = self._loaded_from
        if read_manifest(path)["state"] != identity:
            raise CheckpointError(f"{path} has been replaced since it was loaded; load it again")

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} has no model yet; call fit or load")
