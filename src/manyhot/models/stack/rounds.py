"""The rounds in which a stack learns. Their ends depend only on the number of rows before them.

A row's notes are from the start of its round, so they hold neither its own label nor a later one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from manyhot.data.batch import Batch
from manyhot.models.learner import Pass
from manyhot.models.linear.pieces import Piece
from manyhot.models.linear.schedule import power_of_two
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
# From here on the network learns only one in so many of a round's rows. It has had time to settle,
# and its steps could not be taken side by side. Rounds then grow, to save calls from Python.
_ROWS_LEARNED_IN_FULL = 1 << 19
_ROWS_PER_LEARNED_ROW = 8
_LONG_ROUND_FACTOR = 4


def step_rows(rows_before: int) -> int:
    return _within(rows_before // _ROWS_PER_STEP_ROW, _LEAST_STEP_ROWS, _MOST_STEP_ROWS)


def rows_for_network(rows_before: int, rows: int) -> int:
    """How many of a round's first rows the network learns."""
    if rows_before < _ROWS_LEARNED_IN_FULL:
        return rows
    size = step_rows(rows_before)
    return min(max(rows // _ROWS_PER_LEARNED_ROW // size, 1) * size, rows)


@dataclass(frozen=True)
class RoundSizes:
    """The sizes of the rounds."""

    most_rows: int

    @staticmethod
    def for_sample(sample: Batch, slots: Slots) -> "RoundSizes":
        """A round's inputs and features are to stay in the cache."""
        row_numbers = max(slots.inputs, len(sample.ids) // max(len(sample), 1))
        return RoundSizes(min(max(_MOST_ROUND_NUMBERS // row_numbers, 1), _MOST_ROUND_ROWS))

    def next_rows(self, rows_before: int, where: Pass) -> int:
        of_pass = (where.rows or 0) // _LEAST_ROUNDS_IN_PASS
        wanted = max(rows_before // _ROWS_PER_ROUND_ROW, of_pass)
        factor = 1 if rows_before < _ROWS_LEARNED_IN_FULL else _LONG_ROUND_FACTOR
        size = _within(wanted, _LEAST_ROUND_ROWS, factor * self.most_rows)
        return size - rows_before % size

    def rounds(self, pieces: Iterable[Piece], where: Pass) -> Iterator[list[Piece]]:
        held: list[Piece] = []
        for piece in pieces:
            held.append(piece)
            first = held[0].known
            if piece.known + len(piece.rows) >= first + self.next_rows(first, where):
                yield held
                held = []
        if held:
            yield held


def _within(wanted: int, least: int, most: int) -> int:
    """A power of two."""
    return power_of_two(min(max(wanted, least), most))
