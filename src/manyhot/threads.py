"""Run work on several threads."""

import contextlib
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """How many cores this process can keep busy, within its affinity and its cgroups' quotas."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, _cores_by_quota() or cores)


@functools.cache
def _cores_by_quota() -> int | None:
    """Reading the files takes a millisecond, which a small `partial_fit` would notice."""
    return min(map(math.ceil, _quotas()), default=None)


def _quotas() -> Iterator[float]:
    """In cores. That of any cgroup above this process's own holds too."""
    for line in _text_of(_OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            # Version 2 of cgroups has one file for the two numbers, and version 1 has two.
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_text_of(_CGROUPS / controllers / group / x) for x in files).split()
            if len(words) == 2 and words[0].isdigit():
                yield int(words[0]) / int(words[1])


def _text_of(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def divide(threads: int) -> tuple[int, int]:
    """How many of a training's threads read, and how many learn besides the caller's.

    One reader is the caller itself. Where the machine is the limit, each side gets a spare thread,
    so that no core idles while the other side is behind.
    """
    if threads == 1:
        return 1, 0
    spare = int(threads >= usable_cores())
    readers = threads // 2
    return readers + spare, threads - readers + spare


def map_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`map`, with only a few items ahead of the caller, which bounds the memory."""
    return map_on_workers(work, items, threads if threads > 1 else 0)


def map_on_workers(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """`map_in_order` on so many threads besides the caller's. Items start in their order."""
    if not workers:
        yield from map(work, items)
        return
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextlib.contextmanager
def starting_patient_threads() -> Iterator[None]:
    """A thread that is started in here never interrupts a running one when it wakes, on Linux."""
    try:
        is_usual = os.sched_getscheduler(0) == os.SCHED_OTHER
        if is_usual:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except (AttributeError, OSError):
        is_usual = False
    try:
        yield
    finally:
        if is_usual:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
