"""Settle whether a point in a file's numbers marks decimals or groups thousands."""

import re

import numpy as np

from manyhot.data.background import wait_for_earlier
from manyhot.data.cells import Cells
from manyhot.data.features.rules import Rule
from manyhot.data.formats.chunks import Reading
from manyhot.data.kernels import values
from manyhot.data.kernels.marks import (
    BOTH_MARKS,
    DECIMAL_COMMA,
    DECIMAL_POINT,
    EITHER,
    POINT_GROUPED,
    show_marks,
)
from manyhot.errors import InputError

_DECLARED = {",": values.POINT_GROUPS, ".": values.COMMA_GROUPS}
_COMMA_IN_NUMBER = re.compile(rb",(?<=\d,)\d")
_BOTH_MARKS_IN_QUOTES = re.compile(rb'"[^",.]{1,8}+(?:\.\d{3})++,\d')


class DecimalMarks:
    """The style of one file's numbers. The first block that shows it settles it.

    Spreadsheets separate by semicolons just where the comma marks decimals. There a point groups
    thousands, unless the file shows otherwise. With other separators a point marks decimals, and
    is in doubt only in a column that has decimal commas too. A number like 1.250,5 settles it in
    any file.
    """

    def __init__(self, reading: Reading, separator: str, head: bytes, width: int) -> None:
        declared = reading.decimal
        self._reads_both_marks = Rule.BOTH_MARKS in reading.selection.rules
        self._has_semicolons = separator == ";"
        usual = values.COMMA_IS_DECIMAL if self._has_semicolons else values.COMMA_UNKNOWN
        self._style = _DECLARED[declared] if declared else usual
        sign = _BOTH_MARKS_IN_QUOTES if separator == "," else _COMMA_IN_NUMBER
        in_doubt = self._has_semicolons or sign.search(head)
        self._is_settled = bool(declared or not in_doubt)
        self._shown = np.zeros(width, np.int64)
        self._questions: dict[str, InputError] = {}

    def style(self, cells: Cells) -> int:
        if self._is_settled:
            return self._style
        shown, first_either = np.zeros((2, len(self._shown)), np.int64)
        show_marks(cells.text, cells.spans, shown, first_either)
        if not (shown & ~self._shown).any():
            return self._style
        wait_for_earlier()
        if not self._is_settled:
            problem = (
                "whose point could mark decimals or thousands; pass --decimal . or --decimal ,"
            )
            was_doubtful = bool(self._questions)
            for name, place in cells.columns.items():
                if shown[place] & EITHER:
                    self._questions.setdefault(
                        name, cells.fault(first_either[place], name, problem)
                    )
            # Such a number settles nothing, but its block must always know what earlier ones did.
            self._shown |= shown & ~POINT_GROUPED
            self._settle(cells.columns, was_doubtful)
        return self._style

    def _settle(self, columns: dict[str, int], was_doubtful: bool) -> None:
        """`was_doubtful` says that an earlier block has taken a point for a decimal one."""
        has_both = self._reads_both_marks and (self._shown & BOTH_MARKS).any()
        if (self._shown & DECIMAL_POINT).any():
            self._is_settled = True
        elif has_both and was_doubtful:
            raise next(iter(self._questions.values()))
        elif has_both or (self._has_semicolons and (self._shown & DECIMAL_COMMA).any()):
            self._style = values.POINT_GROUPS
            self._is_settled = True
        else:
            for name, question in self._questions.items():
                if self._has_semicolons or self._shown[columns[name]] & DECIMAL_COMMA:
                    raise question
