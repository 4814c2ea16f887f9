"""Work ahead on other threads, and hand the results over in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# These two bound the memory in flight: items beyond one for each thread, and results of one item.
_SPARE_ITEMS = 1
_WAITING_RESULTS = 3

_worker = threading.local()


def in_parallel(
    items: Iterable[Item], expand: Callable[[Item], Iterable[Result]], threads: int
) -> Generator[Result, None, None]:
    """All that `expand` yields for each item, in order. Errors are raised here, in their turn.

    The threads take items one at a time, and expand them side by side.
    """
    pipeline = _Pipeline(items, expand, threads + _SPARE_ITEMS)
    try:
        for _ in range(threads):
            # Daemons, and never joined, because one may be waiting on a pipe that stays open.
            threading.Thread(target=pipeline.work, daemon=True).start()
        yield from pipeline.results()
    finally:
        pipeline.abandon()


def in_background(items: Iterable[Item]) -> Generator[Item, None, None]:
    """Produce `items` on another thread, a few ahead."""
    return in_parallel(items, lambda item: [item], 1)


def one_ahead(items: Iterator[Item], threads: int) -> Generator[Item, None, None]:
    """For large items: the next is made on another thread, which has ended once this is closed."""
    if threads == 1:
        yield from items
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def wait_for_earlier() -> None:
    """On a thread of `in_parallel`, wait until all earlier items are expanded.

    Call it before settling anything by the first row that shows it, so that the first one does.
    """
    if (current := getattr(_worker, "current", None)) is not None:
        pipeline, task = current
        pipeline.wait_for_earlier(task)


@dataclass(eq=False)
class _Task:
    """What has come of one item so far."""

    results: deque[Any] = field(default_factory=deque)
    error: BaseException | None = None
    is_done: bool = False


class _Abandoned(Exception):
    """Ends a thread whose results nobody wants."""


class _Pipeline:
    def __init__(
        self, items: Iterable[Any], expand: Callable[[Any], Iterable[Any]], most_tasks: int
    ) -> None:
        self._items = iter(items)
        self._expand = expand
        self._most_tasks = most_tasks
        self._tasks: deque[_Task] = deque()
        self._taking = threading.Lock()
        self._changed = threading.Condition()
        self._is_abandoned = False

    def results(self) -> Generator[Any, None, None]:
        while True:
            with self._changed:
                self._wait(lambda: self._tasks)
                task = self._tasks[0]
                self._wait(lambda task=task: task.results or task.is_done)
                ready = [task.results.popleft()] if task.results else []
                is_spent = task.is_done and not task.results
                if is_spent:
                    self._tasks.popleft()
                self._changed.notify_all()
            yield from ready
            if is_spent and isinstance(task.error, StopIteration):
                return
            if is_spent and task.error is not None:
                raise task.error

    def work(self) -> None:
        while self._run(_Task()):
            pass

    def wait_for_earlier(self, task: _Task) -> None:
        with self._changed:
            self._wait(lambda: next(x for x in self._tasks if not x.is_done) is task)

    def abandon(self) -> None:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def _run(self, task: _Task) -> bool:
        """Expand the next item. Returns whether to go on; the items' end counts as an error."""
        try:
            with self._taking:
                self._append(self._tasks, task, self._most_tasks)
                item = next(self._items)
            _worker.current = self, task
            for result in self._expand(item):
                self._append(task.results, result, _WAITING_RESULTS)
        except BaseException as error:
            # The traceback of the usual end would tie this frame, and its buffers, in a circle.
            is_usual = isinstance(error, StopIteration | _Abandoned)
            task.error = StopIteration() if is_usual else error
        _worker.current = None
        with self._changed:
            task.is_done = True
            self._changed.notify_all()
        return task.error is None

    def _append(self, waiting: deque[Any], entry: Any, most: int) -> None:
        with self._changed:
            self._wait(lambda: len(waiting) < most)
            waiting.append(entry)
            self._changed.notify_all()

    def _wait(self, is_ready: Callable[..., Any]) -> None:
        self._changed.wait_for(lambda: self._is_abandoned or is_ready())
        if self._is_abandoned:
            raise _Abandoned
