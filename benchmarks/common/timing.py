"""Time calls of manyhot and of its peers in turn, and print the ratios."""

import statistics
import time
from collections.abc import Callable, Mapping

from benchmarks.common.table import Table, ratio_text, time_text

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


class SpeedTable:
    """A row for each case, with our time and each peer's over ours.

    Other contenders than those of the last row start a new table.
    """

    def __init__(self, heading: str, ours: str = OURS) -> None:
        self._heading = heading
        self._ours = ours
        self._columns: list[str] = []

    def add(
        self, case: str, seconds: Mapping[str, float], more: Mapping[str, str] | None = None
    ) -> dict[str, float]:
        """`more` has further cells by their headings. Returns the peers' ratios."""
        ours = seconds[self._ours]
        ratios = {name: taken / ours for name, taken in seconds.items() if name != self._ours}
        cells = {self._ours: time_text(ours)}
        cells |= {name: ratio_text(ratio) for name, ratio in ratios.items()}
        cells |= more or {}
        if list(cells) != self._columns:
            self._columns = list(cells)
            self._table = Table(self._heading, *cells)
        self._table.row(case, *cells.values())
        return ratios
