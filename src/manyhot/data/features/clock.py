"""Read the column that tells when each row happened."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.features.schema import Column
from manyhot.data.features.times import TimeColumn
from manyhot.data.kernels.values import DECIMAL, INTEGER


class ClockReader:
    """Reads a clock, block after block. It holds times, or numbers that rise with time."""

    def __init__(self, column: Column) -> None:
        self._name = column.name
        self._seconds = TimeColumn(column) if column.holds_times else None

    def times(self, cells: Cells) -> Array:
        """Seconds or plain numbers, and NaN for a cell that is neither."""
        if self._seconds:
            return self._seconds.seconds(cells)
        kinds, amounts, _ = cells.numbers(self._name, may_be_code=False)
        return np.where((kinds == INTEGER) | (kinds == DECIMAL), amounts, np.nan)
