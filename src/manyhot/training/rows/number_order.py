"""Notice rows that are sorted or grouped by a label that is a number."""

import math

import numpy as np

from manyhot.arrays import Array

_SIGNIFICANT = 5


class NumberOrder:
    """`LabelOrder` for regression."""

    def __init__(self) -> None:
        self._last = np.empty(0)
        self._rows = self._rises = self._falls = 0
        self._origin = self._sum = self._squares = self._jumps = 0.0

    def add(self, labels: Array) -> None:
        if not len(labels):
            return
        self._origin = self._origin if self._rows else float(labels[0])
        jumps, distances = np.diff(labels, prepend=self._last), labels - self._origin
        self._rows, self._last = self._rows + len(labels), labels[-1:].copy()
        self._rises += int(np.count_nonzero(jumps > 0))
        self._falls += int(np.count_nonzero(jumps < 0))
        self._sum += float(distances.sum())
        self._squares += float(np.square(distances).sum())
        self._jumps += float(np.square(jumps).sum())

    @property
    def ends_in_run(self) -> bool:
        """Numbers that end far from their mean have drifted, unless they are sorted."""
        return False

    @property
    def is_sorted(self) -> bool:
        """Whether the labels all but only rise, or only fall."""
        fewer, more = sorted((self._rises, self._falls))
        return fewer * 20 < more and (more > 20 or self._correlation > 0.5)

    @property
    def _correlation(self) -> float:
        """Between neighbouring labels, or 0 where chance could explain it."""
        if (spread := self._squares - self._sum**2 / max(self._rows, 1)) <= 0:
            return 0.0
        # The first and last labels have one neighbour, so an outlier there would count half.
        mean = self._origin + self._sum / self._rows
        ends = (self._origin - mean) ** 2 + (float(self._last[0]) - mean) ** 2
        correlation = 1 - (self._jumps + ends) / (2 * spread)
        return correlation if correlation * math.sqrt(self._rows) > _SIGNIFICANT else 0.0
