"""What tables and operators agree on about bags: the ways to pool one, and their offsets."""

from typing import Any

WEIGHTED_MODES = ("sum", "mean", "sqrtn")
# These take each number of the result from a single entry.
CHOOSING_MODES = ("max", "first", "last")
MODES = (*WEIGHTED_MODES, *CHOOSING_MODES)


def check_mode(mode: str, *, weighted: bool = False) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    if weighted and mode not in WEIGHTED_MODES:
        raise ValueError(f"weights need sum, mean or sqrtn, not {mode}")


def check_offsets(name: str, offsets: Any, entries: int) -> None:
    """`offsets` is a NumPy array, or a tensor on any device."""
    if len(offsets) == 0:
        raise ValueError(f"{name} must have one more entry than there are rows")
    falls = offsets[1:] < offsets[:-1]
    # One condition, since each makes a GPU's caller wait.
    if not (offsets[0] != 0) | (offsets[-1] != entries) | falls.any():
        return
    if falls.any():
        found = f"fall after position {int((falls * 1).argmax())}"
    else:
        found = f"run from {int(offsets[0])} to {int(offsets[-1])}"
    raise ValueError(f"{name} must start at 0, never fall, and end at {entries}, but {found}")
