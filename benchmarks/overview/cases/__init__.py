"""The cases of `features.py`. Each module's `cases(large, folder)` yields one interface's."""

from collections.abc import Callable
from typing import NamedTuple

Call = Callable[[], object]


class Case(NamedTuple):
    """Two calls that do one job. They are timed before the next case is asked for."""

    feature: str
    peer: str
    ours: Call
    theirs: Call
