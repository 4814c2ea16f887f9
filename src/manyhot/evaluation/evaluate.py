"""Judge a saved model on labelled rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation.comparison import Comparison
from manyhot.evaluation.groups import GroupMetrics, mean_auc
from manyhot.evaluation.unseen import UnseenShares
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import Metrics, defined
from manyhot.models.scoring import ScoringModel
from manyhot.progress import OnProgress, Progress, ignore_progress


def evaluate(
    directory: Path,
    log: Log,
    on_progress: OnProgress = ignore_progress,
    *,
    group: str | None = None,
    by: str | None = None,
    against: Path | None = None,
) -> dict[str, Any]:
    """The metrics of the model in `directory`, as `manyhot eval --json` prints them."""
    model = ScoringModel.load(directory)
    loss = model.loss
    if group is not None and not loss.has_classes:
        raise InputError("--group gives an AUC, which needs two classes; for slices, pass --by")
    metrics = Metrics(loss)
    groups = GroupMetrics(loss)
    slices = _Slices(loss)
    unseen = None if model.known_ids is None else UnseenShares(model.schema, model.known_ids)
    rival = None
    if against is not None:
        log = log.repeatable()
        rival = _Rival(against, log, loss)
    keep = [name for name in (group, by) if name is not None]
    skipped = 0
    for cells, batch in log.read(model.schema, model.label_reader(), keep):
        scored = model.scorer.outputs(batch), batch.labels, batch.weights
        metrics.add(*scored)
        skipped += int(np.count_nonzero(batch.weights == 0))
        if unseen:
            unseen.add(batch)
        if group is not None:
            groups.add(cells.ids(group), *scored)
        if by is not None:
            slices.add(cells, by, *scored)
        if rival:
            rival.add(batch, scored[0])
        on_progress(Progress("Evaluating", metrics.rows, log.share_read(cells), metrics.loss))
    if not metrics.rows:
        raise log.no_rows()
    if metrics.loss is None:
        raise InputError(f"every row of {log.name} has weight 0 or no label")

    result = {"loss": loss.name, "rows": metrics.rows, "skipped_rows": skipped, **metrics.figures()}
    extras: dict[str, Any] = {"unseen": unseen.summary() if unseen else None}
    if group is not None:
        extras["group_auc"], extras["groups"] = mean_auc(groups.result())
    if by is not None:
        extras["slices"] = slices.summary()
    if rival:
        extras["against"] = rival.comparison.summary()
    return result | extras


class _Slices:
    def __init__(self, loss: Loss) -> None:
        self._metrics = GroupMetrics(loss)
        self._names: dict[int, str] = {}

    def add(self, cells: Cells, column: str, *scored: Array) -> None:
        ids = cells.ids(column)
        self._metrics.add(ids, *scored)
        for id_, row in zip(*(x.tolist() for x in np.unique(ids, return_index=True)), strict=True):
            if id_ not in self._names:
                self._names[id_] = cells.shown(row, column)

    def summary(self) -> list[dict[str, Any]]:
        """The largest first."""
        found = self._metrics.result()
        slices = [
            {"value": self._names[id_], "rows": int(found.rows[place])}
            | {name: defined(values[place]) for name, values in found.metrics.items()}
            for place, id_ in enumerate(found.ids.tolist())
        ]
        return sorted(slices, key=lambda one: (-one["rows"], one["value"]))


class _Rival:
    """A second model, which reads the log for itself, since it may take other columns."""

    def __init__(self, directory: Path, log: Log, loss: Loss) -> None:
        self._model = ScoringModel.load(directory)
        self._name = directory
        if self._model.loss is not loss:
            raise InputError(f"--against {directory} has another loss, so they cannot be compared")
        self.comparison = Comparison(loss)
        self._pieces = self._scored(log.repeatable())
        self._held = np.empty((2, 0))

    def add(self, batch: Batch, outputs: Array) -> None:
        while self._held.shape[1] < len(batch) and (piece := next(self._pieces, None)) is not None:
            self._held = np.hstack([self._held, piece])
        (theirs, labels), self._held = np.hsplit(self._held, [len(batch)])
        if not np.array_equal(labels, batch.labels):
            raise InputError(f"--against {self._name} predicts another label or another class")
        self.comparison.add(outputs, theirs, batch.labels, batch.weights)

    def _scored(self, log: Log) -> Iterator[Array]:
        for _, batch in log.read(self._model.schema, self._model.label_reader()):
            yield np.stack([self._model.scorer.outputs(batch), batch.labels])
