"""The cells of Python values in a column without `Rule.CSV_SPELLING`: mostly their `str`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from manyhot.data.cells import LIST_SEPARATOR

EXACT_FLOATS = 2.0**63


def cell_text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        if value.is_integer() and abs(float(value)) < EXACT_FLOATS:
            return str(int(value))
        return str(value) if value == value else ""
    if isinstance(value, Mapping):
        return " ".join(f"{name}:{amount}" for name, amount in value.items())
    if isinstance(value, list | tuple | set | np.ndarray):
        return LIST_SEPARATOR.join(map(cell_text, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return str.__str__(value)
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)
