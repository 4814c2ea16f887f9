"""Evaluate and predict with a saved model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from manyhot.api.progress import Progress, Report, ignore_progress
from manyhot.api.saved import open_model
from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation.metrics import Metrics, probabilities
from manyhot.online.scorer import Scorer


def evaluate(directory: Path, log: Log, report: Report = ignore_progress) -> dict[str, Any]:
    metrics = Metrics()
    for cells, batch, logits in _scored(directory, log, labelled=True):
        metrics.add(logits, batch.labels, batch.weights)
        report(Progress("Evaluating", metrics.rows, log.share_read(cells), metrics.loss))
    if not metrics.rows:
        raise log.no_rows()
    return {"rows": metrics.rows, "log_loss": metrics.loss, "auc": metrics.auc}


def predict(
    directory: Path,
    log: Log,
    out: IO[bytes],
    keep: Sequence[str] = (),
    report: Report = ignore_progress,
) -> None:
    """Write CSV, one row for each row of the log: the columns in `keep`, then the probability."""
    from manyhot.data.csv_output import PredictionWriter  # Arrow is slow to import.

    if "probability" in keep:
        raise InputError("--keep probability would give the output two columns of that name")
    writer, rows = PredictionWriter(out, keep, "probability"), 0
    for cells, _, logits in _scored(directory, log, labelled=False, keep=keep):
        writer.write(cells, probabilities(logits).astype("f4"))
        rows += len(cells)
        report(Progress("Predicting", rows, log.share_read(cells)))
    writer.finish()


def _scored(
    directory: Path, log: Log, *, labelled: bool, keep: Sequence[str] = ()
) -> Iterator[tuple[Cells, Batch, Array]]:
    with open_model(directory) as (checkpoint, schema):
        scorer = Scorer(checkpoint)
    for cells, batch in log.read(schema, labelled=labelled, keep=keep):
        yield cells, batch, scorer.logits(batch)
