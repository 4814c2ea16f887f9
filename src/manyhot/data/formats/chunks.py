"""What every reader is given, and what it yields."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from manyhot.data.cells import BadRow, Cells
from manyhot.data.options import InputOptions
from manyhot.data.selection import Selection

# Past this, the rank with most to read holds the others up for longer than dealing saves.
_MOST_OVER_FAIR = 1.5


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

    @property
    def decimal(self) -> str | None:
        """The decimal mark that the user has named, now or in training."""
        layout = self.selection.layout
        return self.options.decimal or (layout.decimal if layout else None)


@dataclass(frozen=True)
class Chunk:
    """Some whole records that have been read, but not yet split into cells.

    Attributes:
        split: does that, on any thread and while other chunks are split.
        is_dealt: whether the rows are this rank's alone.
    """

    split: Callable[[], Iterable[Cells | BadRow]]
    is_dealt: bool = False


def is_fair(loads: Sequence[int]) -> bool:
    """Whether no rank would have much more to read than its share."""
    return max(loads) * len(loads) <= _MOST_OVER_FAIR * sum(loads)
