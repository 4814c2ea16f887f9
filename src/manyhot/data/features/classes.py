"""Labels that are classes: find those of a log, and read them as numbers."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import wait_for_earlier
from manyhot.data.cells import Cells, excerpt
from manyhot.data.features.label_columns import amounts_and_ids, check_rows
from manyhot.data.features.rules import ALL_RULES, Rule
from manyhot.data.features.schema import Class, Classes
from manyhot.data.kernels.characters import PLAIN_PUNCTUATION
from manyhot.data.kernels.values import FALSE_ID, TRUE_ID
from manyhot.errors import InputError
from manyhot.kernels.compiler.jit import kernel_holding_gil

MAX_CLASSES = 1000
_CLASSES_SHOWN = 5
# The zeros of 0101 and 1.10 tell codes apart. Those of 7.0 do not, since tools add them to 7.
_CODE = re.compile(r"[-+]?(0\d+(\.\d*)?|\d+\.\d*[1-9]0+)|\d+e\d+|[\d_]*_[\d_]*")


class TwoClasses:
    """Labels of two classes, as 0 and 1. Between a usual 0 and 1, a label may be a rate.

    Both 0 and -1 in one log would be three classes, so the first of them to occur is the negative.
    So is the first other word, for a model that has met only the positive one.
    """

    def __init__(self, classes: Classes, rules: Rule = ALL_RULES) -> None:
        self._classes = classes
        self._meaning = meaning_under(rules)
        self._are_usual = _meaning(classes[0]) in (0, -1) and _meaning(classes[1]) == 1
        self._negative = None if self._are_usual else classes[0]

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        if self._are_usual:
            labels, valid = self._usual_labels(cells, column)
            problem = (
                "which is not a label; labels are 0 to 1, -1 and 1, or true and false. "
                "For two words pass --positive, for more classes --loss softmax, "
                "and for any number --loss squared"
            )
        else:
            labels, valid = self._words(cells, column, unlabelled)
            named = [excerpt(str(word)) for word in (self._classes[1], self._negative) if word]
            problem = f"which is not a label; the positive one is {', the other '.join(named)}"
        check_rows(valid | unlabelled, cells, column, problem)
        return labels

    def of_values(self, values: Array) -> Array:
        if self._are_usual and are_rates(values):
            return values.astype(np.float32)
        found, inverse = distinct_labels(values)
        return np.array([*map(self._place_of, found)], np.float32)[inverse]

    def _place_of(self, label: Class) -> int:
        if label in self._classes:
            return self._classes.index(label)
        for place, known in enumerate(self._classes):
            if self._meaning(label) == self._meaning(known):
                return place
        raise _unknown_label(label, self._classes)

    def _usual_labels(self, cells: Cells, column: str) -> tuple[Array, Array]:
        amounts, ids = amounts_and_ids(cells, column)
        if self._negative is None:
            is_negative = (amounts == 0) | (amounts == -1) | (ids == FALSE_ID)
            if is_negative.any():
                self._settle_negative(-1.0 if amounts[is_negative.argmax()] == -1 else 0.0)
        labels, valid = np.empty(len(ids), np.float32), np.empty(len(ids), bool)
        _read_usual_labels(amounts, ids, -1.0 if self._negative == -1 else 0.0, labels, valid)
        return labels, valid

    def _settle_negative(self, label: Class) -> None:
        wait_for_earlier()
        if self._negative is None:
            self._negative = label

    def _words(self, cells: Cells, column: str, unlabelled: Array) -> tuple[Array, Array]:
        firsts, inverse = _distinct_cells(cells, column)
        labels = np.zeros(len(firsts), np.float32)
        valid = np.zeros(len(firsts), bool)
        for place in np.argsort(firsts):
            word = cells.cell(firsts[place], column).strip()
            if not word or unlabelled[firsts[place]]:
                continue
            labels[place] = self._meaning(word) == self._meaning(self._classes[1])
            if self._negative is None and not labels[place]:
                self._settle_negative(word)
            valid[place] = labels[place] or self._meaning(word) == self._meaning(self._negative)
            if not valid[place]:
                break
        return labels[inverse], valid[inverse]


class SomeClasses:
    """Labels that are 1 for the `positives`, and 0 for any other of their kind.

    Beside a positive 1.1, the label 1.10 is another code, or else the same number as another tool
    writes it. It is known for the first once the log has shown 1.1 too, and refused until then.
    """

    def __init__(self, positives: Sequence[Class], rules: Rule = ALL_RULES) -> None:
        self._meaning = meaning_under(rules)
        self._positives = {*map(self._meaning, positives)}
        self._are_numbers = all(isinstance(_meaning(label), float) for label in positives)
        self._not_shown = {self._meaning(label): label for label in positives}

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        firsts, inverse = _distinct_cells(cells, column)
        words = cells.texts(firsts, column)
        if doubt := self._doubt(words):
            raise cells.fault(firsts[doubt[0]], column, doubt[1])
        sides = np.array([*map(self._side_of, words)])[inverse]
        problem = "which is not a number" if self._are_numbers else "which is not a label"
        check_rows((sides >= 0) | unlabelled, cells, column, problem)
        return (sides > 0).astype(np.float32)

    def of_values(self, values: Array) -> Array:
        """An estimator predicts these classes as false and true, so it takes those too."""
        if values.dtype == bool:
            return values.astype(np.float32)
        found, inverse = distinct_labels(values)
        if doubt := self._doubt(found):
            raise InputError(f"y holds {found[doubt[0]]!r}, {doubt[1]}")
        sides = np.array([*map(self._side_of, found)], np.float32)
        if sides.min(initial=0) < 0:
            raise InputError(f"y holds {found[sides.argmin()]!r}, which is not a label")
        return sides[inverse]

    def _side_of(self, label: Class) -> int:
        meaning = _meaning(label)
        if meaning == "" or (self._are_numbers and not isinstance(meaning, float)):
            return -1
        return int(self._meaning(label) in self._positives)

    def _doubt(self, labels: Sequence[Class]) -> tuple[int, str] | None:
        """The place of a label that may be a positive in another spelling, and the problem."""
        codes = [*map(self._meaning, labels)]
        numbers = [*map(_meaning, labels)]
        for code, positive in [*self._not_shown.items()]:
            if _meaning(positive) not in numbers:
                continue
            wait_for_earlier()
            if code in codes:
                self._not_shown.pop(code, None)
            elif code in self._not_shown:
                problem = f"which may or may not be the positive {positive!r}; spell the two alike"
                return numbers.index(_meaning(positive)), problem
        return None


class ManyClasses:
    """Labels as their places among the `classes`."""

    def __init__(self, classes: Classes, rules: Rule = ALL_RULES) -> None:
        self._classes = classes
        self._meaning = meaning_under(rules)
        self._by_text = {str(label): place for place, label in enumerate(classes)}
        self._by_meaning = {self._meaning(label): place for place, label in enumerate(classes)}

    def read(self, cells: Cells, column: str, unlabelled: Array) -> Array:
        firsts, inverse = _distinct_cells(cells, column)
        words = (cells.cell(row, column).strip() for row in firsts.tolist())
        places = np.array([*map(self._place_of_word, words)], np.float32)[inverse]
        problem = f"which is none of the model's classes: {_some_of(self._classes)}"
        check_rows((places >= 0) | unlabelled, cells, column, problem)
        return places.clip(min=0)

    def of_values(self, values: Array) -> Array:
        found, inverse = distinct_labels(values)
        places = np.array([self._place_of_word(str(label)) for label in found], np.float32)
        if places.min(initial=0) < 0:
            raise _unknown_label(found[places.argmin()], self._classes)
        return places[inverse]

    def _place_of_word(self, word: str) -> int:
        if word in self._by_text:
            return self._by_text[word]
        return self._by_meaning.get(self._meaning(word), -1)


def find_two_classes(blocks: Iterable[Cells], column: str, positive: str | None) -> Classes:
    """The classes of a log, which is read up to the first label that is not the positive one."""
    for cells in blocks:
        for _, word in distinct_words(cells, column):
            if positive is not None:
                if _meaning_as_code(word) != _meaning_as_code(positive):
                    return word, positive
                continue
            if _meaning(word) == 1:
                continue
            if word.casefold() == "false":
                return False, True
            return (-1 if _meaning(word) == -1 else 0), 1
    return (0, 1) if positive is None else (None, positive)


def is_one_of_many_numbers(positive: str, cells: Cells, column: str) -> bool:
    """Whether these labels are a scale, such as ratings, on which the `positive` is one step."""
    words = [positive, *(word for _, word in distinct_words(cells, column))]
    are_numbers = all(isinstance(_meaning(word), float) for word in words)
    return are_numbers and len({*map(_meaning_as_code, words)}) > 2


def words_with_faults(cells: Cells, column: str) -> list[tuple[str, InputError]]:
    """Each different label, with the error to raise if it is one class too many."""
    problem = f"which is a class too many; the limit is {MAX_CLASSES:,}"
    found = zip(range(MAX_CLASSES + 1), distinct_words(cells, column), strict=False)
    return [(word, cells.fault(row, column, problem)) for _, (row, word) in found]


def gather_classes(found: Iterable[tuple[str, InputError]]) -> Classes:
    """The classes among `words_with_faults`, spelled as at first, with numbers first."""
    spellings: dict[Any, str] = {}
    for word, fault in found:
        spellings.setdefault(_meaning_as_code(word), word)
        if len(spellings) > MAX_CLASSES:
            raise fault
    words = sorted(spellings.values(), key=_class_order)
    # They get the type that pandas reads them in, so that an estimator predicts its user's `y`.
    for parse in (int, _whole_float, {"False": False, "True": True}.__getitem__):
        with contextlib.suppress(ValueError, OverflowError, KeyError):
            if all(str(parse(word)) == word for word in words):
                return tuple(map(parse, words))
    return tuple(words)


def _class_order(word: str) -> tuple[bool, str | float | None, str]:
    meaning = _meaning(word)
    return isinstance(meaning, str), meaning, word


def _whole_float(word: str) -> float:
    return float(int(float(word)))


def distinct_words(cells: Cells, column: str) -> Iterator[tuple[int, str]]:
    """Each different text of a column but the empty one, with the row that first has it."""
    for row in np.sort(_distinct_cells(cells, column)[0]).tolist():
        if word := cells.cell(row, column).strip():
            yield row, word


def distinct_labels(values: Array) -> tuple[list[Any], Array]:
    """The different labels among an estimator's `y`, and each row's place among them."""
    try:
        found, inverse = np.unique(values, return_inverse=True)
    except TypeError:
        raise InputError("y has missing labels, or labels of several types") from None
    if any(label is None or label != label for label in found):
        raise InputError("y has missing labels")
    return [np.asarray(label).item() for label in found], inverse


def are_rates(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(((values >= 0) & (values <= 1)).all())


def meaning_under(rules: Rule) -> Callable[[Class], object]:
    """What gives the spellings of one class, and no others, the same value."""
    return _meaning_as_code if Rule.CLASS_CODES in rules else _meaning


@kernel_holding_gil
def _read_usual_labels(
    amounts: Array, ids: Array, negative: float, labels: Array, valid: Array
) -> None:
    for row in range(len(ids)):
        id_ = ids[row]
        amount = 1.0 if id_ == TRUE_ID else 0.0 if id_ == FALSE_ID else amounts[row]
        is_positive = (amount > 0) & (amount <= 1)
        labels[row] = amount if is_positive else 0.0
        valid[row] = is_positive | (amount == negative)


def _distinct_cells(cells: Cells, column: str) -> tuple[Array, Array]:
    """The first row of each different cell, and each row's place among those."""
    _, firsts, inverse = np.unique(cells.ids(column), return_index=True, return_inverse=True)
    return firsts, inverse


def _unknown_label(label: Class, classes: Classes) -> InputError:
    return InputError(f"y holds {label!r}, which is none of the classes: {_some_of(classes)}")


def _some_of(classes: Classes) -> str:
    shown = ", ".join(excerpt(str(label)) for label in classes[:_CLASSES_SHOWN])
    more = len(classes) - _CLASSES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown


def _meaning(label: Class) -> str | float | None:
    """Letter case and a closing full stop do not make another class."""
    if label is None:
        return None
    word = str(label).strip().casefold().removesuffix(".")
    with contextlib.suppress(ValueError):
        return float(word) if word != "nan" else word
    return {"true": 1.0, "false": 0.0}.get(word, word)


def _meaning_as_code(label: Class) -> str | float | int | None:
    """A class is no amount, so 1.10 is not 1.1, and long whole numbers stay exact."""
    word = str(label).translate(PLAIN_PUNCTUATION).strip().casefold().removesuffix(".")
    if _CODE.fullmatch(word):
        return word
    with contextlib.suppress(ValueError):
        return int(word.removesuffix(".0"))
    meaning = _meaning(label)
    return word if isinstance(meaning, str) else meaning
