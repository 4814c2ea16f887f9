"""Read one column of labels, from a file's cells or from values in memory."""

from typing import Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.kernels.values import DECIMAL, EMPTY_ID, INTEGER
from manyhot.errors import InputError

MAX_NUMBER = 1e30


class LabelColumn(Protocol):
    """Turns labels into the numbers that a loss takes."""

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        """The labels in a column. Those of the `unlabelled` rows are 0."""

    def of_values(self, values: Array) -> Array:
        """The same, for an estimator's `y`."""


class Numbers:
    """Labels that are numbers, from `least` up."""

    def __init__(self, least: float = -MAX_NUMBER) -> None:
        self._least = least
        self._range = f"between {least:g} and {MAX_NUMBER:g}"

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        amounts, _ = amounts_and_ids(cells, column)
        valid = self._are_valid(amounts)
        check_rows(valid | unlabelled, cells, column, f"which is not a number {self._range}")
        return np.where(valid, amounts, 0)

    def of_values(self, values: Array) -> Array:
        numbers = values.astype(np.float64)
        if not (valid := self._are_valid(numbers)).all():
            row = int(valid.argmin())
            found = str(numbers[row]).replace("nan", "NaN")
            raise InputError(f"y must be numbers {self._range}, but row {row + 1} holds {found}")
        return numbers

    def _are_valid(self, numbers: Array) -> Array:
        valid: Array = (numbers >= self._least) & (numbers <= MAX_NUMBER)
        return valid


def empty_cells(cells: Cells, column: str) -> Array:
    empty: Array = cells.ids(column) == EMPTY_ID.view(np.int64)
    return empty


def amounts_and_ids(cells: Cells, column: str) -> tuple[Array, Array]:
    """A cell that is no number has the amount NaN."""
    kinds, amounts, ids = cells.numbers(column, may_be_code=False)
    amounts[(kinds != INTEGER) & (kinds != DECIMAL)] = np.nan
    return amounts, ids


def check_rows(valid: Array, cells: Cells, column: str, problem: str) -> None:
    if not valid.all():
        raise cells.bad_row(int(valid.argmin()), column, problem)
