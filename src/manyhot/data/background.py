"""Overlap the stages of a pipeline."""

import contextlib
import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")
_DEPTH = 4


def in_background(items: Iterable[Item]) -> Generator[Item, None, None]:
    """Produce `items` on another thread, a few ahead and in order. Its errors are raised here."""
    ready: queue.Queue[tuple[bool, Any]] = queue.Queue(_DEPTH)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((True, item))
                if abandoned.is_set():
                    return
            ready.put((False, None))
        except BaseException as error:
            ready.put((False, error))

    # A daemon, and never joined, because it may be waiting on a pipe that stays open.
    threading.Thread(target=produce, daemon=True).start()
    try:
        while (message := ready.get())[0]:
            yield message[1]
        if message[1] is not None:
            raise message[1]
    finally:
        abandoned.set()
        with contextlib.suppress(queue.Empty):
            while True:
                ready.get_nowait()
