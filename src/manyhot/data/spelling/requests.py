"""Turn a request's value into its cell, for one column of a model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyhot.data.features.checks import EXACT_IN_FLOAT32, ROUNDED_ID, form_problem
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column
from manyhot.data.spelling import python, raw_python
from manyhot.data.spelling.python import NoSpellingError, form_of


def speller(column: Column) -> Callable[[Any], str]:
    """It raises NoSpellingError where a frame with the same value would be refused."""
    cell_text = python.cell_text if Rule.CSV_SPELLING in column.rules else raw_python.cell_text

    def spell(value: Any) -> str:
        if type(value) is float:
            return cell_text(value)
        if problem := form_problem(column, form_of(value)):
            raise NoSpellingError(problem)
        if column.large_ids and type(value) is np.float32 and abs(value) >= EXACT_IN_FLOAT32:
            raise NoSpellingError(f"{value}, {ROUNDED_ID}")
        return cell_text(value)

    return spell
