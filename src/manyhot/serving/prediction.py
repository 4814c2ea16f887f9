"""Write a saved model's predictions for a log."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.saved import open_model
from manyhot.models.scoring import ScoringModel
from manyhot.progress import OnProgress, Progress
from manyhot.serving.predictor import Predictor
from manyhot.serving.reasons import Reasons
from manyhot.serving.uncertainty import Uncertainty
from manyhot.serving.writers.arrays import cell_array, number_array
from manyhot.serving.writers.writer import Writer


class Results:
    """The columns that `predict` writes: those in `keep`, the prediction, and what is asked for."""

    def __init__(
        self,
        directory: Path,
        keep: Sequence[str] = (),
        *,
        explain: int | None = None,
        uncertainty: bool = False,
    ) -> None:
        with open_model(directory) as saved:
            self._model = model = ScoringModel.of(saved)
            self._uncertainty = Uncertainty.of_saved(saved, model) if uncertainty else None
        self._keep = keep
        # A probability has no more digits than its weights. A number may have a large offset.
        self._precision = np.float32 if model.loss.has_classes else np.float64
        columns = [(name, pa.string()) for name in keep]
        kind = pa.from_numpy_dtype(self._precision)
        columns += [(heading, kind) for heading in model.loss.for_each_output(model.loss.heading)]
        if uncertainty:
            columns += [(name, kind) for name in model.loss.for_each_output("logit_std")]
        self._reasons = None
        if explain is not None:
            self._reasons = Reasons(Predictor(model), explain, self._precision)
            columns += self._reasons.columns
        self.columns = pa.schema(columns)
        for name, count in Counter(self.columns.names).items():
            if count > 1:
                raise InputError(f"--keep {name} would give the output two columns of that name")

    def write(self, log: Log, writer: Writer, on_progress: OnProgress) -> None:
        """A row for each row of the log."""

        def encode(cells: Cells, batch: Batch) -> tuple[Any, int, float | None]:
            return writer.encode(self._arrays(cells, batch)), len(cells), log.share_read(cells)

        done = 0
        for block, rows, share in log.map(self._model.schema, None, self._keep, encode):
            writer.write(block)
            done += rows
            on_progress(Progress("Predicting", done, share))

    def _arrays(self, cells: Cells, batch: Batch) -> list[pa.Array]:
        """An array for each of the `columns`."""
        arrays = [cell_array(cells, name) for name in self._keep]
        outputs = self._model.scorer.outputs(batch)
        arrays += self._by_output(self._model.loss.link(outputs))
        if self._uncertainty:
            arrays += self._by_output(self._uncertainty.deviations(batch, outputs))
        if self._reasons:
            arrays += self._reasons.of(cells, batch)
        return arrays

    def _by_output(self, numbers: Array) -> list[pa.Array]:
        columns = np.atleast_2d(numbers.T).astype(self._precision, order="C")
        return [*map(number_array, columns)]
