"""Let many threads predict with a model, or one change it."""

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """A writer waits only for the readers that came before it."""

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._reader_left = threading.Condition()
        self._readers = 0

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._door, self._reader_left:
            self._readers += 1
        try:
            yield
        finally:
            with self._reader_left:
                self._readers -= 1
                self._reader_left.notify()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._door:
            with self._reader_left:
                self._reader_left.wait_for(lambda: not self._readers)
            yield
