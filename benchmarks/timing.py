"""Time manyhot and its peers in turn, and print ratios."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

OURS = "manyhot"


def measure(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 5,
    seconds: float = 0.1,
    warm_up: bool = True,
) -> dict[str, float]:
    """Median seconds per call of each contender.

    Contenders take turns, so that a slow spell of the machine hits them all. A turn lasts about
    `seconds`, and at least one call. To `warm_up` is to make one untimed call each first.
    """
    for call in contenders.values() if warm_up else ():
        call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            turn_ends = time.perf_counter() + seconds
            finished = 0.0
            while finished < turn_ends:
                started = time.perf_counter()
                call()
                finished = time.perf_counter()
                samples[name].append(finished - started)
    return {name: statistics.median(times) for name, times in samples.items()}


def report(title: str, seconds: Mapping[str, float], *, ours: str = OURS) -> dict[str, float]:
    """Print each time with its ratio to ours, and return the peers' ratios."""
    ratios = {name: taken / seconds[ours] for name, taken in seconds.items() if name != ours}
    width = max(map(len, seconds))
    print(f"\n{title}")
    for name, taken in seconds.items():
        ratio = f"  {ratios[name]:7.2f} times ours" if name in ratios else ""
        print(f"  {name:<{width}}  {taken * 1e3:10.3f} ms{ratio}", flush=True)
    return ratios


def compare(
    title: str, contenders: Mapping[str, Callable[[], object]], *, rounds: int = 5
) -> dict[str, float]:
    """Measure and report. One contender is named `OURS`."""
    return report(title, measure(contenders, rounds=rounds))


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.machine()
    return f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}"
