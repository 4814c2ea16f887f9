"""Give a model the overall rate of its log's latest rows, where it has not learned them last."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.schema import Column
from manyhot.data.features.times import TimeColumn
from manyhot.models.losses.loss import Loss

_SHARE = 0.2
_MAX_ROWS = 50_000
_MAX_FEATURES = 1 << 21
_MAX_OUTPUTS = 1 << 22
_NEWTON_STEPS = 40
_SETTLED = 1e-6
# A shift within this many standard errors is taken for chance.
_SIGNIFICANT = 3


class LatestRows:
    """The end of the rows that pass by."""

    def __init__(self) -> None:
        self._batches: deque[Batch] = deque()
        self._rows_seen = 0
        self._rows = 0
        self._features = 0

    def add(self, batch: Batch, cells: Cells, kept: Array) -> None:
        """The batch has the rows `kept` of the `cells`."""
        self._batches.append(batch)
        self._rows_seen += len(batch)
        self._rows += len(batch)
        self._features += len(batch.ids)
        while True:
            oldest = self._batches[0]
            rows_without = self._rows - len(oldest)
            features_without = self._features - len(oldest.ids)
            if rows_without < _MAX_ROWS and features_without < _MAX_FEATURES:
                return
            self._batches.popleft()
            self._rows = rows_without
            self._features = features_without

    def batches(self) -> list[Batch]:
        if not self._rows:
            return []
        held = Batch.join([*self._batches])
        wanted = min(int(self._rows_seen * _SHARE), _MAX_ROWS)
        first_fitting = int(held.offsets.searchsorted(len(held.ids) - _MAX_FEATURES))
        return [held.slice(max(len(held) - wanted, first_fitting), len(held))]


class NewestRows(LatestRows):
    """Those with the latest times. A log that starts newest first may yet go on with later days."""

    def __init__(self, column: Column) -> None:
        super().__init__()
        self._column = TimeColumn(column)
        self._times: list[Array] = []
        self._earliest = -np.inf

    def add(self, batch: Batch, cells: Cells, kept: Array) -> None:
        self._rows_seen += len(batch)
        times = self._column.seconds(cells)[kept]
        late = np.flatnonzero(times > self._earliest)
        if not len(late):
            return
        self._batches.append(own := batch.take(late))
        self._times.append(times[late])
        self._rows += len(own)
        self._features += len(own.ids)
        if self._rows > 2 * _MAX_ROWS or self._features > 2 * _MAX_FEATURES:
            self._keep_newest()

    def batches(self) -> list[Batch]:
        if self._rows:
            self._keep_newest()
            self._batches[0] = self._batches[0].take(np.arange(self._rows)[::-1])
            self._times[0] = self._times[0][::-1]
        return super().batches()

    def _keep_newest(self) -> None:
        """Leave one batch, newest first."""
        rows, times = Batch.join(self._batches), np.concatenate(self._times)
        # Of equal times, the row that was read first is the newer.
        order = (-times).argsort(kind="stable")[:_MAX_ROWS]
        fitting = np.diff(rows.offsets)[order].cumsum().searchsorted(_MAX_FEATURES, "right")
        order = order[: max(fitting, 1)]
        if len(order) < len(rows):
            self._earliest = times[order[-1]]
        self._batches = deque([own := rows.take(order)])
        self._times = [times[order]]
        self._rows, self._features = len(own), len(own.ids)


def needed_shift(loss: Loss, scored: Iterable[tuple[Array, Array, Array]]) -> Array | float:
    """What to add to every output so that it fits some outputs, labels and weights on average."""
    pieces: deque[tuple[Array, Array, Array]] = deque()
    for piece in scored:
        pieces.append(piece)
        while sum(outputs.size for outputs, _, _ in pieces) - pieces[0][0].size >= _MAX_OUTPUTS:
            pieces.popleft()
    if not pieces:
        return 0.0
    outputs, labels, weights = map(np.concatenate, zip(*pieces, strict=True))
    weights = weights / weights.mean()
    # By the errors before the shift, since a few rows of one label leave none after it.
    slopes, curvatures = loss.derivatives(outputs, labels)
    evidence = (weights @ slopes) ** 2
    noise = _SIGNIFICANT**2 * (weights**2 @ slopes**2)
    if not loss.has_dispersion:
        # Rows that lack the rarer label by chance have tiny errors, all of one sign.
        noise = np.maximum(noise, _SIGNIFICANT**2 * (weights @ curvatures))
    kept: Array = np.where(evidence > noise, 1 - noise / np.where(evidence, evidence, 1), 0)
    return kept * _best_shift(loss, outputs, labels, weights) if kept.any() else 0.0


def _best_shift(loss: Loss, outputs: Array, labels: Array, weights: Array) -> Array:
    # Coupled outputs all step at once, which would overshoot up to twice.
    damping = 0.5 if loss.has_coupled_outputs else 1.0
    shift = np.zeros(outputs.shape[1:])
    for _ in range(_NEWTON_STEPS):
        slopes, curvatures = loss.derivatives(outputs + shift, labels)
        information = np.maximum(weights @ curvatures, np.finfo(float).tiny)
        step = -damping * (weights @ slopes) / information
        shift = shift + np.clip(step, -loss.longest_step, loss.longest_step)
        if (np.abs(step) <= _SETTLED * np.abs(shift)).all():
            break
    return shift
