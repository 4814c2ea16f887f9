"""The rounds in which a stack learns. Their ends depend only on the number of rows before them.

A row's notes are from the start of its round, so they hold neither its own label nor a later one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.rows import RowStream
from manyhot.models.learner import Pass
from manyhot.models.linear.layout import Examples
from manyhot.models.stack.descent import Lesson
from manyhot.models.stack.slots import Slots

# A round has up to this share of the rows before it, or of those of its pass if that is more.
_ROWS_PER_ROUND_ROW = 8
_LEAST_ROUNDS_IN_PASS = 16
_LEAST_ROUND_ROWS = 64
_MOST_ROUND_ROWS = 8192
_MOST_ROUND_NUMBERS = 1 << 20
# Likewise a step of the network.
_ROWS_PER_STEP_ROW = 1024
_LEAST_STEP_ROWS = 256
_MOST_STEP_ROWS = 1024


class Noted(NamedTuple):
    """Some of this rank's rows, and what the linear model knew before it learned them."""

    examples: Examples
    notes: Array
    stand_ins: Array
    biases: Array

    def lesson(self, slots: Slots) -> Lesson:
        rows = self.examples
        features = rows.fields, rows.places, rows.values
        linear, inputs = slots.fill(rows.offsets, features, self.notes, self.stand_ins, self.biases)
        return Lesson(inputs, linear, rows.bases, rows.labels, rows.weights)


@dataclass
class Round:
    """Rows that the linear model has learned, in one piece or several, and the network has not.

    Attributes:
        dispersion: the variance of the noise, over that which the loss's curvature stands for.
        fullness: the share of the rows that comes before it, out of those by the end of its pass.
    """

    rows_before: int
    dispersion: float
    fullness: float
    batches: list[Batch] = field(default_factory=list)
    noted: list[Noted] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    @property
    def step_rows(self) -> int:
        wanted = self.rows_before // _ROWS_PER_STEP_ROW
        return _power_of_two(wanted, _LEAST_STEP_ROWS, _MOST_STEP_ROWS)

    def whole(self, slots: Slots) -> tuple[Batch, Lesson]:
        lessons = [noted.lesson(slots) for noted in self.noted]
        if len(lessons) == 1:
            return self.batches[0], lessons[0]
        return Batch.join(self.batches), Lesson(*map(np.concatenate, zip(*lessons, strict=True)))


@dataclass(frozen=True)
class Schedule:
    """The sizes of the rounds."""

    most_rows: int

    @staticmethod
    def for_sample(sample: Batch, slots: Slots) -> "Schedule":
        """A round's inputs and features are to stay in the cache."""
        row_numbers = max(slots.inputs, len(sample.ids) // max(len(sample), 1))
        return Schedule(min(max(_MOST_ROUND_NUMBERS // row_numbers, 1), _MOST_ROUND_ROWS))

    def next_rows(self, rows_before: int, where: Pass) -> int:
        of_pass = (where.rows or 0) // _LEAST_ROUNDS_IN_PASS
        wanted = max(rows_before // _ROWS_PER_ROUND_ROW, of_pass)
        size = _power_of_two(wanted, _LEAST_ROUND_ROWS, self.most_rows)
        return size - rows_before % size

    def cut(self, batches: Iterable[Batch], rows_before: int, where: Pass) -> Iterator[Batch]:
        rows = RowStream(batches)
        while batch := rows.next(self.next_rows(rows_before, where)):
            rows_before += len(batch)
            yield batch


def _power_of_two(wanted: int, least: int, most: int) -> int:
    """The largest up to `wanted`, once that is within the bounds."""
    return 1 << (min(max(wanted, least), most).bit_length() - 1)
