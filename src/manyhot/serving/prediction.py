"""Write a saved model's predictions for a log."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.scoring import ScoringModel
from manyhot.progress import OnProgress, Progress, ignore_progress
from manyhot.serving.csv_output import PredictionWriter


def predict(
    directory: Path,
    log: Log,
    out: IO[bytes],
    keep: Sequence[str] = (),
    on_progress: OnProgress = ignore_progress,
) -> None:
    """Write CSV, one row for each row of the log: the columns in `keep`, then the prediction."""
    model = ScoringModel.load(directory)
    heading = model.loss.heading
    if heading in keep:
        raise InputError(f"--keep {heading} would give the output two columns of that name")
    writer = PredictionWriter(out, keep, heading)
    # A probability has no more digits than its weights. A number may have a large offset.
    precision = np.float32 if model.loss.has_classes else np.float64
    rows = 0
    for cells, batch in log.read(model.schema, keep=keep):
        predictions = model.loss.link(model.scorer.outputs(batch))
        writer.write(cells, predictions.astype(precision))
        rows += len(cells)
        on_progress(Progress("Predicting", rows, log.share_read(cells)))
    writer.finish()
