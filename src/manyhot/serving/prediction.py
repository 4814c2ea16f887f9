"""Write a saved model's predictions for a log."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.metrics import probabilities
from manyhot.progress import Progress, Report, ignore_progress
from manyhot.serving.csv_output import PredictionWriter
from manyhot.serving.predictor import Predictor


def predict(
    directory: Path,
    log: Log,
    out: IO[bytes],
    keep: Sequence[str] = (),
    report: Report = ignore_progress,
) -> None:
    """Write CSV, one row for each row of the log: the columns in `keep`, then the prediction."""
    model = Predictor.load(directory)
    regression = model.schema.loss == "squared"
    heading = "prediction" if regression else "probability"
    if heading in keep:
        raise InputError(f"--keep {heading} would give the output two columns of that name")
    writer, rows = PredictionWriter(out, keep, heading), 0
    for cells, batch in log.read(model.schema, labelled=False, keep=keep):
        outputs = model.scorer.logits(batch)
        writer.write(cells, outputs if regression else probabilities(outputs).astype(np.float32))
        rows += len(cells)
        report(Progress("Predicting", rows, log.share_read(cells)))
    writer.finish()
