"""Turn a Python value into its cell."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from manyhot.data.cells import LIST_SEPARATOR

COLLECTIONS = (list, tuple, set, np.ndarray, Mapping)


def cell_text(value: Any) -> str:
    """The value as a CSV file would hold it."""
    if isinstance(value, float | np.floating):
        return float_text(value)
    if isinstance(value, Mapping):
        return " ".join(f"{name}:{amount}" for name, amount in value.items())
    if isinstance(value, COLLECTIONS):
        return LIST_SEPARATOR.join(map(cell_text, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return str.__str__(value)
    return "" if value is None or str(value) in ("<NA>", "NaT") else str(value)


def float_text(value: Any) -> str:
    if value.is_integer() and abs(value) < 2.0**63:
        return str(int(value))
    return str(value) if value == value else ""
