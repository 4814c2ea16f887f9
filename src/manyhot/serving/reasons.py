"""The columns that `predict --explain` adds."""

import numpy as np
import pyarrow as pa

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.serving.predictor import Predictor
from manyhot.serving.writers.arrays import cell_array, joined, number_array


class Reasons:
    """Each row's `count` largest effects, with the cells that have them. Threads may share it."""

    def __init__(self, predictor: Predictor, count: int, precision: type[np.floating]) -> None:
        self._names = predictor.schema.names
        self._explainer = predictor.explainer
        self._count = min(count, len(self._names))
        self._precision = precision
        number = pa.from_numpy_dtype(precision)
        self.columns = [("base", number)]
        for rank in range(1, self._count + 1):
            self.columns += (f"reason_{rank}", pa.string()), (f"effect_{rank}", number)
        self.columns.append(("rest", number))

    def of(self, cells: Cells, batch: Batch) -> list[pa.Array]:
        """An array for each of the `columns`."""
        effects = self._explainer.effects(batch)
        rows = np.arange(len(batch))
        texts = [joined(f"{name}=".encode(), cell_array(cells, name)) for name in self._names]
        by_column_and_row = pa.concat_arrays(texts)
        largest = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, : self._count]

        arrays = [self._numbers(np.full(len(batch), self._explainer.base))]
        for chosen in largest.T:
            arrays.append(by_column_and_row.take(number_array(chosen * len(batch) + rows)))
            arrays.append(self._numbers(effects[rows, chosen]))
            effects[rows, chosen] = 0
        arrays.append(self._numbers(effects.sum(1)))
        return arrays

    def _numbers(self, numbers: Array) -> pa.Array:
        return number_array(numbers.astype(self._precision))
