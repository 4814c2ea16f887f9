"""Train a model from a log, and save it."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.api.progress import Progress, Report, ignore_progress
from manyhot.api.saved import open_model
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import check_destination, write_checkpoint
from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.declared import Declared
from manyhot.data.label_order import LabelOrder
from manyhot.data.log import Log
from manyhot.data.schema import Schema
from manyhot.data.shuffle import shuffled
from manyhot.errors import InputError
from manyhot.evaluation.metrics import Metrics
from manyhot.online.learner import Learner, Settings


@dataclass(frozen=True)
class Training:
    """`settings` holds only the fields of `Settings` that were given, so saved ones carry over."""

    declared: Declared
    settings: Mapping[str, Any] = field(default_factory=dict)
    start_from: Path | None = None
    shuffle: bool | None = None  # None: only if the rows are grouped by label


class _Pass:
    """One pass over a log, from a fresh model or a saved one."""

    def __init__(self, log: Log, training: Training, report: Report) -> None:
        self._log, self._report = log, report
        if training.start_from is None:
            self.learner = Learner(Settings(**training.settings))
            self.schema: Schema = log.infer_schema(training.declared)
            self.earlier_rows = 0
        else:
            with open_model(training.start_from) as (checkpoint, self.schema):
                training.declared.check_agrees(self.schema, f"the model in {training.start_from}")
                settings = checkpoint.state["learner"]["settings"] | dict(training.settings)
                self.learner = Learner.load(checkpoint, Settings(**settings))
                self.earlier_rows = checkpoint.state["rows"]
        self.rows = 0
        self.metrics = Metrics()
        self.order = LabelOrder(self.learner.examples, self.learner.positives)
        self._share: float | None = None

    def run(self, *, shuffle: bool) -> None:
        batches = self._read(announce=shuffle)
        if shuffle:
            batches = shuffled(batches, self.learner.settings.seed)
            batches = in_background(batches) if self._log.threads > 1 else batches
        for batch, logits in self.learner.learn(batches, overlap=self._log.threads > 1):
            self.metrics.add(logits, batch.labels, batch.weights)
            self.order.add(batch.labels)
            share = self.metrics.rows / self.rows if shuffle else self._share
            self._report(Progress("Training", self.metrics.rows, share, self.metrics.loss))
        if not self.rows:
            raise self._log.no_rows()

    def _read(self, *, announce: bool) -> Iterator[Batch]:
        for cells, batch in self._log.read(self.schema, labelled=True):
            self.rows += len(batch)
            self._share = self._log.share_read(cells)
            if announce:
                self._report(Progress("Shuffling", self.rows, self._share))
            yield batch if batch.weights.all() else batch.take(np.flatnonzero(batch.weights))


def train(
    log: Log,
    out: Path,
    training: Training,
    *,
    overwrite: bool = False,
    report: Report = ignore_progress,
) -> dict[str, Any]:
    """Returns a summary. Log loss and AUC are progressive: each row is scored, then learned."""
    started = time.perf_counter()
    start = training.start_from
    overwrite |= start is not None and start.exists() and out.exists() and out.samefile(start)
    check_destination(out, replace=overwrite)

    shuffle = bool(training.shuffle)
    result = _Pass(log, training, report)
    result.run(shuffle=shuffle)
    _check_both_labels(result, log)
    if training.shuffle is None and result.order.is_grouped and not log.is_stream:
        del result  # Two tables at once would double the peak memory.
        shuffle = True
        result = _Pass(log, training, report)
        result.run(shuffle=True)
    if result.order.is_sorted and not shuffle:
        raise InputError(
            f"the rows of {log.name} are sorted or grouped by label, which would ruin the model; "
            "pass --shuffle, which goes through temporary files"
        )

    report(Progress("Saving", result.rows))
    learner, table = result.learner, result.learner.table
    table.enforce_max_rows()
    nonzero_weights = _save(result, out, overwrite=overwrite)
    return {
        "model": "linear",
        "rows": result.rows,
        "total_rows": result.earlier_rows + result.rows,
        "log_loss": result.metrics.loss,
        "auc": result.metrics.auc,
        "ids": len(table),
        "waiting_ids": table.waiting,
        "nonzero_weights": nonzero_weights,
        "memory_bytes": table.nbytes,
        "seconds": time.perf_counter() - started,
        "shuffled": shuffle,
        "grouped_by_label": result.order.is_grouped and not shuffle,
        "label": result.schema.label,
        "weight": result.schema.weight,
        "settings": vars(learner.settings),
        "columns": result.schema.describe(),
        "unused_columns": log.unread_columns,
    }


def _check_both_labels(result: _Pass, log: Log) -> None:
    """A short log of one label may follow earlier training; a long one is half of a sorted log."""
    if not result.metrics.rows:
        raise InputError(f"every row of {log.name} has weight 0, so there is nothing to learn")
    if 0 in result.order.counts and (not result.earlier_rows or result.order.is_sorted):
        raise InputError(
            f"every row of {log.name} has the same label in {result.schema.label!r}; "
            "a model needs rows of both"
        )


def _save(result: _Pass, out: Path, *, overwrite: bool) -> int:
    """Returns the number of non-zero weights, counted on the way out."""
    learner, nonzero = result.learner, []

    def counted(parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            nonzero.append(np.count_nonzero(learner.fold(part)) if "weight" in part else 0)
            yield part

    state = {
        "model": "linear",
        "schema": result.schema.to_json(),
        "rows": result.earlier_rows + result.rows,
        "learner": learner.state(),
    }
    groups = dict(learner.groups())
    write_checkpoint(out, state, groups | {"table": counted(groups["table"])}, replace=overwrite)
    return int(sum(nonzero))
