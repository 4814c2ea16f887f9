"""Spell pandas' periods from the ordinals that Arrow and Parquet hold, without pandas."""

import re

import numpy as np

from manyhot.arrays import Array
from manyhot.data.spelling.python import NoSpellingError

# NumPy counts these from 1970 too.
_NUMPY_UNITS = {"Y": "Y", "M": "M", "D": "D", "h": "h", "min": "m"}
_NUMPY_UNITS |= {unit: unit for unit in ("s", "ms", "us", "ns")}
_OLDER_NAMES = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}
# Week 0 ends on one of the seven days from Sunday, 28 December 1969.
_WEEK_ENDS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_END_OF_WEEK_0 = np.datetime64("1969-12-28")


def period_texts(ordinals: Array, frequency: str) -> list[str]:
    """The text that `str` gives each period."""
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    unit = _OLDER_NAMES.get(unit, unit)
    if unit == "Q":
        return [f"{1970 + quarter // 4}Q{quarter % 4 + 1}" for quarter in ordinals.tolist()]
    if unit == "W":
        ends = _END_OF_WEEK_0 + (7 * ordinals + _WEEK_ENDS.index(anchor or "SUN"))
        return [f"{end - 6}/{end}" for end in ends]
    if unit not in _NUMPY_UNITS:
        raise NoSpellingError(f"periods of the frequency {frequency}, which cannot be read")
    moments = ordinals.astype(f"M8[{_NUMPY_UNITS[unit]}]")
    texts = np.datetime_as_string(moments, "m" if unit == "h" else None)
    return [text.replace("T", " ") for text in texts.tolist()]
