"""Notice rows that are sorted or grouped by label.

A learner that updates after every example follows the latest labels. On sorted rows its running
loss looks perfect, and the model that it ends with is ruined.
"""

import math

import numpy as np

from manyhot.arrays import Array

# Below these, an order could be chance: standard deviations, and the log of a run's probability.
_SIGNIFICANT = 5
_IMPOSSIBLE = -30
_CLUSTERED = 0.5
# The shares of the rarer label that may stand in one run, and in each of many runs.
_MOST_IN_ONE_RUN = 1 / 3
_MOST_IN_EACH_RUN = 1 / 50


class LabelOrder:
    """`rows` and `positives` are those of earlier training, against which a run is judged too."""

    def __init__(self, rows: int = 0, positives: int = 0) -> None:
        self._earlier = (rows - positives, positives)
        self.counts = [0, 0]
        self._changes = 0
        self._longest = [0, 0]
        self._last_label = 0
        self._last_run = 0

    def add(self, labels: Array) -> None:
        if not len(labels):
            return
        starts = np.flatnonzero(np.diff(labels, prepend=np.nan))
        runs, run_labels = np.diff(starts, append=len(labels)), labels[starts]
        continues = self._last_run == 0 or labels[0] == self._last_label
        self._changes += len(runs) - int(continues)
        for label in (0, 1):
            self.counts[label] += int(runs[run_labels == label].sum())
        runs[0] += self._last_run if continues else 0
        for label in (0, 1):
            self._longest[label] = int(runs[run_labels == label].max(initial=self._longest[label]))
        self._last_label, self._last_run = int(labels[-1]), int(runs[-1])

    @property
    def ends_in_run(self) -> bool:
        return self._is_impossible(self._last_label, self._last_run)

    @property
    def is_sorted(self) -> bool:
        """Whether the rarer label stands in a few blocks. A drift or a quiet spell does not."""
        if 0 in self.counts:
            return self.ends_in_run
        rarer = int(self.counts[1] <= self.counts[0])
        run = self._longest[rarer]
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
        correlation = 1 - self._changes / (2 * self.counts[0] * self.counts[1] / rows)
        # With a handful of positives, one chance pair of them would pass the usual test.
        significant = correlation * math.sqrt(rows) > _SIGNIFICANT
        return correlation if significant and correlation * min(self.counts) > 2 else 0.0

    def _is_impossible(self, label: int, run: int) -> bool:
        """Whether shuffled rows would all but never hold such a run."""
        rows = sum(self.counts) + sum(self._earlier)
        share = (self.counts[label] + self._earlier[label]) / max(rows, 1)
        return run > 0 and run * math.log(share) + math.log(sum(self.counts)) < _IMPOSSIBLE
