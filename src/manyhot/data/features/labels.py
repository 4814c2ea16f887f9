"""Read each row's label and weight."""

import contextlib
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells, excerpt
from manyhot.data.kernels.values import DECIMAL, EMPTY, FALSE_ID, INTEGER, TRUE_ID

LOSSES = ("logistic", "squared")
MAX_NUMBER = 1e30
Class: TypeAlias = str | int | float | bool | None
# The negative class and the positive one. The first is None if a stream's first rows lacked it.
Classes: TypeAlias = tuple[Class, Class]


class LabelReader:
    """Gives 0 and 1 for two classes, or the numbers themselves if `classes` is None."""

    def __init__(self, column: str, classes: Classes | None, *, may_be_empty: bool) -> None:
        self._column = column
        self._classes = classes
        self._may_be_empty = may_be_empty
        self._usual = classes is not None and _are_usual(classes)
        self._negative = None if classes is None or self._usual else classes[0]

    def read(self, cells: Cells) -> tuple[Array, Array]:
        """The labels, and which rows have none."""
        kinds, amounts, ids = cells.numbers(self._column)
        amounts[(kinds != INTEGER) & (kinds != DECIMAL)] = np.nan
        empty = (kinds == EMPTY) & self._may_be_empty
        if self._classes is None:
            valid = np.abs(amounts) <= MAX_NUMBER
            labels = np.where(valid, amounts, 0)
            problem = f"which is not a number between -{MAX_NUMBER} and {MAX_NUMBER}"
        elif self._usual:
            amounts[ids == TRUE_ID], amounts[ids == FALSE_ID] = 1, 0
            # Both 0 and -1 in one log would be three classes, so the first of them settles it.
            if self._negative is None and len(found := amounts[(amounts == 0) | (amounts == -1)]):
                self._negative = found[0]
            valid = (amounts == 1) | (amounts == self._negative)
            labels = (amounts == 1).astype(np.float32)
            problem = (
                "which is not a label; labels are 0 and 1, -1 and 1, or true and false. "
                "For two words pass --positive, and for any number --loss squared"
            )
        else:
            labels, valid = self._words(cells, ids)
            named = [excerpt(str(word)) for word in (self._classes[1], self._negative) if word]
            problem = f"which is not a label; the positive one is {', the other '.join(named)}"
        if not (valid := valid | empty).all():
            raise cells.fault(int(valid.argmin()), self._column, problem)
        return labels, empty

    def _words(self, cells: Cells, ids: Array) -> tuple[Array, Array]:
        assert self._classes is not None
        _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        labels, valid = np.zeros(len(firsts), np.float32), np.zeros(len(firsts), bool)
        for place in np.argsort(firsts):
            text = cells.cell(firsts[place], self._column).strip()
            labels[place] = _meaning(text) == _meaning(self._classes[1])
            if self._negative is None and text and not labels[place]:
                self._negative = text
            valid[place] = labels[place] or _meaning(text) == _meaning(self._negative)
            if text and not valid[place]:
                break
        return labels[inverse], valid[inverse]


def infer_classes(column: str, positive: str | None, blocks: Iterable[Cells]) -> Classes:
    """Reads up to the first label that is not the positive one."""
    for cells in blocks:
        for row in np.sort(np.unique(cells.ids(column), return_index=True)[1]):
            word = cells.cell(row, column).strip()
            if word and not same_class(word, 1 if positive is None else positive):
                if positive is not None:
                    return word, positive
                is_false = word.casefold() == "false"
                return (False, True) if is_false else (-1 if same_class(word, -1) else 0, 1)
    return (0, 1) if positive is None else (None, positive)


def same_class(first: Class, second: Class) -> bool:
    return _meaning(first) == _meaning(second)


def read_weights(cells: Cells, column: str, *, may_be_empty: bool) -> Array:
    kinds, amounts, _ = cells.numbers(column)
    empty = (kinds == EMPTY) & may_be_empty
    amounts[empty] = 1
    valid = (kinds == INTEGER) | (kinds == DECIMAL) | empty
    if not (valid := valid & (amounts >= 0) & (amounts <= MAX_NUMBER)).all():
        problem = f"which is not a weight; weights are numbers from 0 to {MAX_NUMBER}"
        raise cells.fault(int(valid.argmin()), column, problem)
    return amounts


def _are_usual(classes: Classes) -> bool:
    return _meaning(classes[0]) in (0, -1) and _meaning(classes[1]) == 1


def _meaning(label: Class) -> str | float | None:
    """Letter case and a closing full stop do not make another class."""
    if label is None:
        return None
    word = str(label).strip().casefold().removesuffix(".")
    with contextlib.suppress(ValueError):
        return float(word) if word != "nan" else word
    return {"true": 1.0, "false": 0.0}.get(word, word)
