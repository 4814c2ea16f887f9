"""Let many threads predict with a model, or one change it."""

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """`with` it is to read. A writer waits only for the readers that came before it.

    A generator's context would take a reader longer than scoring a row.
    """

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._counting = threading.Lock()
        # Held while there is any reader. The last to leave releases it.
        self._room = threading.Lock()
        self._readers = 0

    def __enter__(self) -> None:
        with self._door, self._counting:
            self._readers += 1
            if self._readers == 1:
                self._room.acquire()

    def __exit__(self, *_: object) -> None:
        with self._counting:
            self._readers -= 1
            if not self._readers:
                self._room.release()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._door, self._room:
            yield
