"""Notice rows that are sorted or grouped by one of several classes."""

import math

import numpy as np

from manyhot.arrays import Array

_SIGNIFICANT = 5
_MOST_RUNS_PER_CLASS = 50


class ClassOrder:
    """`LabelOrder` for labels that number their classes."""

    def __init__(self, classes: int) -> None:
        self._counts = np.zeros(classes, np.int64)
        self._changes = 0
        self._last = np.empty(0)

    def add(self, labels: Array) -> None:
        if not len(labels):
            return
        self._counts += np.bincount(labels.astype(np.int64), minlength=len(self._counts))
        self._changes += int(np.count_nonzero(np.diff(labels, prepend=self._last)))
        self._last = labels[-1:].copy()

    @property
    def ends_in_run(self) -> bool:
        return False

    @property
    def is_sorted(self) -> bool:
        """Whether the classes stand in a few blocks each, and in far fewer than by chance."""
        rows = int(self._counts.sum())
        chance_of_same = float(np.square(self._counts / max(rows, 1)).sum())
        expected = rows * (1 - chance_of_same)
        deviation = math.sqrt(max(expected * chance_of_same, 0))
        most = min(expected / 2, expected - _SIGNIFICANT * deviation)
        classes = int(np.count_nonzero(self._counts))
        return self._changes < min(most, _MOST_RUNS_PER_CLASS * classes)
