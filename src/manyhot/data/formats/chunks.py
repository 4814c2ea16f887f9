"""What every reader is given, and what it yields."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from manyhot.data.cells import BadRow, Cells
from manyhot.data.options import InputOptions
from manyhot.data.selection import Selection


@dataclass(frozen=True)
class Reading:
    """One reading of a log.

    Attributes:
        rank: which of `ranks` processes this is. A reader that can skip the others' rows does.
    """

    selection: Selection
    options: InputOptions
    threads: int = 1
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class Chunk:
    """Some whole records that have been read, but not yet split into cells.

    Attributes:
        split: does that, on any thread and while other chunks are split.
        is_dealt: whether the rows are this rank's alone.
    """

    split: Callable[[], Iterable[Cells | BadRow]]
    is_dealt: bool = False
