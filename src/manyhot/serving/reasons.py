"""The columns that `predict --explain` adds."""

import numpy as np
import pyarrow as pa

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.serving.predictor import Predictor
from manyhot.serving.writers.arrays import bytes_array, cell_array, joined, number_array

_EFFECTS_AT_ONCE = 1 << 22


class Reasons:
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
            if self._loss.has_coupled_outputs:
                classes = bytes_array([name.encode() for name in self._loss.names])
                arrays.append(classes.take(number_array(found.outputs)))
            arrays.append(self._numbers(found.bases))
            for columns, effects in zip(found.columns.T, found.effects.T, strict=True):
                arrays.append(by_column_and_row.take(number_array(columns * len(rows) + rows)))
                arrays.append(self._numbers(effects))
            arrays.append(self._numbers(found.rests))
        return arrays

    def _numbers(self, numbers: Array) -> pa.Array:
        return number_array(numbers.astype(self._precision))
