"""Read each row's label and weight, from a file's cells or from values in memory."""

import contextlib
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import wait_for_earlier
from manyhot.data.cells import Cells, excerpt
from manyhot.data.features.schema import Class, Classes
from manyhot.data.kernels.values import DECIMAL, EMPTY, FALSE_ID, INTEGER, TRUE_ID
from manyhot.errors import InputError

MAX_NUMBER = 1e30


class LabelReader(Protocol):
    """Turns labels into the numbers that a loss takes."""

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        """The labels in a column. Those of the `unlabelled` rows are 0."""

    def of_values(self, values: Array) -> Array:
        """The same, for an estimator's `y`."""


class NumberReader:
    """Labels that are numbers."""

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        amounts, _ = _amounts_and_ids(cells, column)
        valid = np.abs(amounts) <= MAX_NUMBER
        problem = f"which is not a number between -{MAX_NUMBER} and {MAX_NUMBER}"
        _check(valid | unlabelled, cells, column, problem)
        return np.where(valid, amounts, 0)

    def of_values(self, values: Array) -> Array:
        numbers = values.astype(np.float64)
        if not (np.abs(numbers) <= MAX_NUMBER).all():
            raise InputError(f"y must be numbers between -{MAX_NUMBER} and {MAX_NUMBER}, not NaN")
        return numbers


class TwoClassReader:
    """Labels of two classes, as 0 and 1.

    Both 0 and -1 in one log would be three classes, so the first of them to occur is the negative.
    So is the first other word, for a model that has met only the positive one.
    """

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._are_usual = _meaning(classes[0]) in (0, -1) and _meaning(classes[1]) == 1
        self._negative = None if self._are_usual else classes[0]

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        if self._are_usual:
            labels, valid = self._usual_labels(cells, column)
            problem = (
                "which is not a label; labels are 0 and 1, -1 and 1, or true and false. "
                "For two words pass --positive, and for any number --loss squared"
            )
        else:
            labels, valid = self._words(cells, column)
            named = [excerpt(str(word)) for word in (self._classes[1], self._negative) if word]
            problem = f"which is not a label; the positive one is {', the other '.join(named)}"
        _check(valid | unlabelled, cells, column, problem)
        return labels

    def of_values(self, values: Array) -> Array:
        found, inverse = distinct_labels(values)
        return np.array([*map(self._side_of, found)], np.float32)[inverse]

    def _side_of(self, label: Class) -> int:
        exact = [side for side in (1, 0) if label == self._classes[side]]
        alike = [side for side in (1, 0) if same_class(label, self._classes[side])]
        if not exact and not alike:
            raise InputError(f"y holds {label!r}, which is neither of the classes {self._classes}")
        return (exact or alike)[0]

    def _usual_labels(self, cells: Cells, column: str) -> tuple[Array, Array]:
        amounts, ids = _amounts_and_ids(cells, column)
        amounts[ids == TRUE_ID] = 1
        amounts[ids == FALSE_ID] = 0
        if self._negative is None and len(negatives := amounts[(amounts == 0) | (amounts == -1)]):
            self._settle_negative(negatives[0])
        positive = amounts == 1
        return positive.astype(np.float32), positive | (amounts == self._negative)

    def _settle_negative(self, label: Class) -> None:
        wait_for_earlier()
        if self._negative is None:
            self._negative = label

    def _words(self, cells: Cells, column: str) -> tuple[Array, Array]:
        _, ids = _amounts_and_ids(cells, column)
        _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        labels = np.zeros(len(firsts), np.float32)
        valid = np.zeros(len(firsts), bool)
        for place in np.argsort(firsts):
            word = cells.cell(firsts[place], column).strip()
            labels[place] = same_class(word, self._classes[1])
            if self._negative is None and word and not labels[place]:
                self._settle_negative(word)
            valid[place] = labels[place] or same_class(word, self._negative)
            if word and not valid[place]:
                break
        return labels[inverse], valid[inverse]


def find_two_classes(blocks: Iterable[Cells], column: str, positive: str | None) -> Classes:
    """The classes of a log, which is read up to the first label that is not the positive one."""
    for cells in blocks:
        for row in np.sort(np.unique(cells.ids(column), return_index=True)[1]):
            word = cells.cell(row, column).strip()
            if not word or same_class(word, 1 if positive is None else positive):
                continue
            if positive is not None:
                return word, positive
            if word.casefold() == "false":
                return False, True
            return (-1 if same_class(word, -1) else 0), 1
    return (0, 1) if positive is None else (None, positive)


def distinct_labels(values: Array) -> tuple[list[Any], Array]:
    """The different labels among an estimator's `y`, and each row's place among them."""
    try:
        found, inverse = np.unique(values, return_inverse=True)
    except TypeError:
        raise InputError("y has missing labels, or labels of several types") from None
    if any(label is None or label != label for label in found):
        raise InputError("y has missing labels")
    return [np.asarray(label).item() for label in found], inverse


def same_class(first: Class, second: Class) -> bool:
    return _meaning(first) == _meaning(second)


def empty_cells(cells: Cells, column: str) -> Array:
    empty: Array = cells.numbers(column)[0] == EMPTY
    return empty


def read_weights(cells: Cells, column: str, *, may_be_empty: bool) -> Array:
    amounts, _ = _amounts_and_ids(cells, column)
    if may_be_empty:
        amounts[empty_cells(cells, column)] = 1
    problem = f"which is not a weight; weights are numbers from 0 to {MAX_NUMBER}"
    _check((amounts >= 0) & (amounts <= MAX_NUMBER), cells, column, problem)
    return amounts


def _amounts_and_ids(cells: Cells, column: str) -> tuple[Array, Array]:
    """A cell that is no number has the amount NaN."""
    kinds, amounts, ids = cells.numbers(column, may_be_code=False)
    amounts[(kinds != INTEGER) & (kinds != DECIMAL)] = np.nan
    return amounts, ids


def _check(valid: Array, cells: Cells, column: str, problem: str) -> None:
    if not valid.all():
        raise cells.bad_row(int(valid.argmin()), column, problem)


def _meaning(label: Class) -> str | float | None:
    """Letter case and a closing full stop do not make another class."""
    if label is None:
        return None
    word = str(label).strip().casefold().removesuffix(".")
    with contextlib.suppress(ValueError):
        return float(word) if word != "nan" else word
    return {"true": 1.0, "false": 0.0}.get(word, word)
