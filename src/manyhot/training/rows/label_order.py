"""Notice rows that are sorted or grouped by label.

A learner that updates after every example follows the latest labels. On sorted rows its running
loss looks perfect, and the model that it ends with is ruined.
"""

import math

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel_holding_gil

# Below these, an order could be chance: standard deviations, and the log of a run's probability.
_SIGNIFICANT = 5
_IMPOSSIBLE = -30
_CLUSTERED = 0.5
# The shares of the rarer label that may stand in one run, and in each of many runs.
_MOST_IN_ONE_RUN = 1 / 3
_MOST_IN_EACH_RUN = 1 / 50
# What is kept of the labels so far. The first two have a place for each label.
_COUNT, _LONGEST, _CHANGES, _LAST_LABEL, _LAST_RUN, _PLACES = 0, 2, 4, 5, 6, 7


class LabelOrder:
    """`rows` and `positives` are those of earlier training, against which a run is judged too."""

    def __init__(self, rows: int = 0, positives: int = 0) -> None:
        self._earlier = (rows - positives, positives)
        self._seen = np.zeros(_PLACES, np.int64)

    def add(self, labels: Array) -> bool:
        """Returns False, and stops, at a label that is neither 0 nor 1."""
        return _count_runs(labels, self._seen)

    @property
    def counts(self) -> list[int]:
        """The rows of each label."""
        return [int(self._seen[_COUNT + label]) for label in (0, 1)]

    @property
    def ends_in_run(self) -> bool:
        return self._is_impossible(int(self._seen[_LAST_LABEL]), int(self._seen[_LAST_RUN]))

    @property
    def is_sorted(self) -> bool:
        """Whether the rarer label stands in a few blocks. A drift or a quiet spell does not."""
        if 0 in self.counts:
            return self.ends_in_run
        rarer = int(self.counts[1] <= self.counts[0])
        run = int(self._seen[_LONGEST + rarer])
        is_impossible = self._is_impossible(rarer, run)
        is_clustered = self._correlation > _CLUSTERED
        if run > _MOST_IN_ONE_RUN * self.counts[rarer]:
            return is_impossible or is_clustered
        return run > _MOST_IN_EACH_RUN * self.counts[rarer] and is_impossible and is_clustered

    @property
    def _correlation(self) -> float:
        """Between neighbouring labels, or 0 where chance could explain it."""
        rows = sum(self.counts)
        if 0 in self.counts:
            return 0.0
        correlation = 1 - int(self._seen[_CHANGES]) / (2 * math.prod(self.counts) / rows)
        # With a handful of positives, one chance pair of them would pass the usual test.
        significant = correlation * math.sqrt(rows) > _SIGNIFICANT
        return correlation if significant and correlation * min(self.counts) > 2 else 0.0

    def _is_impossible(self, label: int, run: int) -> bool:
        """Whether shuffled rows would all but never hold such a run."""
        rows = sum(self.counts) + sum(self._earlier)
        share = (self.counts[label] + self._earlier[label]) / max(rows, 1)
        return run > 0 and run * math.log(share) + math.log(sum(self.counts)) < _IMPOSSIBLE


@kernel_holding_gil
def _count_runs(labels: Array, seen: Array) -> bool:
    last, run = seen[_LAST_LABEL], seen[_LAST_RUN]
    for value in labels:
        label = int(value)
        if label != value:
            return False
        seen[_CHANGES] += (label != last) & (run > 0)
        run = run * (label == last) + 1
        last = label
        seen[_COUNT + label] += 1
        seen[_LONGEST + label] = max(seen[_LONGEST + label], run)
    seen[_LAST_LABEL], seen[_LAST_RUN] = last, run
    return True
