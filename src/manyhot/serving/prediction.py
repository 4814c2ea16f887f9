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
from manyhot.serving.uncertainty import Uncertainty
from manyhot.serving.writers.arrays import bytes_array, cell_array, joined, number_array
from manyhot.serving.writers.formats import Writer

_EFFECTS_AT_ONCE = 1 << 22


class Results:
    """The columns that `predict` writes: those in `keep`, the prediction, and what is asked for."""

    def __init__(
        self, directory: Path, keep: Sequence[str], *, explain: int | None, uncertainty: bool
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
            self._reasons = _Reasons(Predictor(model), explain, self._precision)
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


class _Reasons:
    """Each row's `count` largest effects, with the cells that have them. Threads may share it.

    Each of several labels has its own. Of several classes, each row's likeliest is explained.
    """

    def __init__(self, predictor: Predictor, count: int, precision: type[np.floating]) -> None:
        self._names = predictor.schema.names
        self._explainer = predictor.explainer
        self._count = min(count, len(self._names))
        self._precision = precision
        number = pa.from_numpy_dtype(precision)
        self._loss = loss = predictor.model.loss
        own = [("base", number)]
        for rank in range(1, self._count + 1):
            own += (f"reason_{rank}", pa.string()), (f"effect_{rank}", number)
        own.append(("rest", number))
        self.columns = [("explained_class", pa.string()), *own] if loss.has_coupled_outputs else own
        if loss.has_several_labels:
            self.columns = [(f"{name}_{label}", kind) for label in loss.names for name, kind in own]

    def of(self, cells: Cells, batch: Batch) -> list[pa.Array]:
        """An array for each of the `columns`."""
        step = max(_EFFECTS_AT_ONCE // (len(self._names) * self._loss.output_count), 1)
        if len(batch) > step:
            spans = [(start, start + step) for start in range(0, len(batch), step)]
            pieces = [self.of(cells.slice(*span), batch.slice(*span)) for span in spans]
            return [pa.concat_arrays(column) for column in zip(*pieces, strict=True)]
        rows = np.arange(len(batch))
        texts = [joined(f"{name}=".encode(), cell_array(cells, name)) for name in self._names]
        by_column_and_row = pa.concat_arrays(texts)
        arrays = []
        for found in self._explainer.largest(batch, self._count, self._loss):
            if found.classes is not None:
                classes = bytes_array([name.encode() for name in self._loss.names])
                arrays.append(classes.take(number_array(found.classes)))
            arrays.append(self._numbers(found.bases))
            for columns, effects in zip(found.columns.T, found.effects.T, strict=True):
                arrays.append(by_column_and_row.take(number_array(columns * len(rows) + rows)))
                arrays.append(self._numbers(effects))
            arrays.append(self._numbers(found.rests))
        return arrays

    def _numbers(self, numbers: Array) -> pa.Array:
        return number_array(numbers.astype(self._precision))
