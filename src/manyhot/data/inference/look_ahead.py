"""The one look at a log's rows from which its columns are judged.

It goes no further than it is asked to, in three reaches. The first rows give each column's values.
The near rows show how often values repeat, and what a column holds once the log has got going. The
far rows serve columns that are empty at first, or whose whole range matters.

The reaches count rows and cells, so a file, a pipe and a frame give the same answers.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells, text_ids
from manyhot.data.features.times import is_named_for_time
from manyhot.data.inference.pieces import after, compact, joined, merged_by_file, real_cells, up_to
from manyhot.data.kernels.values import MISSING_IDS
from manyhot.data.log import Log
from manyhot.data.selection import Selection

# These show a kind of value that one row in a hundred has.
FIRST_ROWS = 1_000
# A column with fewer real values among them is followed further.
_ENOUGH_VALUES = 100
# A value that fills the first rows may be a placeholder, but is likelier a constant.
_MAX_ROWS_OF_ONE_VALUE = 100_000
# A very wide log has too few near rows to show anything that the first rows do not.
_LEAST_ROWS_WITH_LATER = 5 * FIRST_ROWS
# One in this many of the far rows is kept.
_FAR_STRIDE = 16
_PLACEHOLDERS = ["?", "-", "--", ".", "none", "nil", "unknown", "Unknown", "UNKNOWN", "missing"]
_PLACEHOLDERS_OF_TIMES = ["0", "-1", "0000-00-00", "0000-00-00 00:00:00"]


@dataclass(frozen=True)
class Reach:
    """How far a look goes. It ends with the block that passes any of these."""

    rows: int
    cells: int
    size: int

    def most_rows(self, width: int) -> int:
        return max(min(self.rows, self.cells // width), FIRST_ROWS)


_FIRST = Reach(FIRST_ROWS, 0, 256 << 20)
# These are all held in memory.
_NEAR = Reach(100_000, 1 << 20, 32 << 20)
_FAR = Reach(1_000_000, 1 << 25, 256 << 20)


class LookAhead:
    """A log's rows, as far as they have been asked for. It leaves the log whole.

    Attributes:
        first_blocks: only the last of them passes FIRST_ROWS.
        first_rows: just those, as few blocks.
        far_share: the share of the log that `far_rows` stand for, unless it is a stream.
    """

    def __init__(self, log: Log, selection: Selection) -> None:
        self._log = log
        self._selection = selection
        self._rest = log.repeatable().blocks(selection)
        self.first_blocks = list(self._within(_FIRST, self._rest))
        if not self.first_blocks:
            raise log.no_rows()
        self.first_rows = merged_by_file(up_to(self.first_blocks, FIRST_ROWS))
        self.far_share: float | None = None
        self._far_blocks: Iterator[Cells] = iter(())
        self._far_rows: list[Cells] = []
        self._searches: dict[str, _Search] = {}

    def first_values(self, name: str) -> Cells:
        """A column's real cells among the first rows."""
        return joined([real_cells(x, name, _fillers(name)) for x in self.first_rows], name)

    def further_values(self, first: dict[str, Cells], ranged: Sequence[str]) -> dict[str, Cells]:
        """The first real cells of the columns whose `first` values are too few to judge by.

        This begins the one pass over the far rows. `far_rows` will have those columns and the
        `ranged` ones.
        """
        going = [x for name, cells in first.items() if (x := _Search.of(name, cells))]
        self._searches = {search.name: search for search in going}
        self._far_blocks = self._read_far([*dict.fromkeys([*ranged, *self._searches])])
        while going and (cells := next(self._far_blocks, None)) is not None:
            going = [search for search in going if search.goes_on_after(cells)]
        return {name: joined(x.found, name) for name, x in self._searches.items() if x.found}

    def has_values(self, name: str) -> bool:
        is_found = name in self._searches and self._searches[name].found
        return bool(is_found or len(self.first_values(name)))

    def far_rows(self) -> list[Cells]:
        """Rows that are spread evenly over the far ones."""
        for _ in self._far_blocks:
            pass
        return self._far_rows

    def later_values(self, name: str) -> Cells | None:
        """A column's cells among the last of the near rows, last first."""
        real = [real_cells(x, name, MISSING_IDS.view(np.int64)) for x in self._later_rows]
        return joined(real, name) if any(map(len, real)) else None

    def repeats(self, name: str) -> Array:
        """How often each of a column's real values occurs among the near rows, rarest first."""
        ids = np.concatenate([cells.ids(name) for cells in self._near_rows])
        values, counts = np.unique(ids, return_counts=True)
        found: Array = np.sort(counts[~np.isin(values, _fillers(name))])
        return found

    @property
    def _width(self) -> int:
        assert self._selection.layout is not None
        return len(self._selection.layout.names)

    @functools.cached_property
    def _near_blocks(self) -> list[Cells]:
        blocks = list(self._within(_NEAR, itertools.chain(self.first_blocks, self._rest)))
        return max(blocks, self.first_blocks, key=len)

    @functools.cached_property
    def _near_rows(self) -> list[Cells]:
        return list(up_to(self._near_blocks, _NEAR.most_rows(self._width)))

    @functools.cached_property
    def _later_rows(self) -> list[Cells]:
        if _NEAR.most_rows(self._width) < _LEAST_ROWS_WITH_LATER:
            return []
        rows = sum(map(len, self._near_rows))
        if rows <= FIRST_ROWS:
            return []
        last = merged_by_file(after(self._near_rows, rows - FIRST_ROWS))
        return [cells.take(np.arange(len(cells))[::-1]) for cells in reversed(last)]

    def _read_far(self, names: Sequence[str]) -> Iterator[Cells]:
        """The far blocks from the first row on. Some rows of each are kept."""
        near = self._near_blocks
        following = next(self._rest, None)
        blocks: Iterable[Cells]
        if following is None:
            blocks = near
        elif following.forms is None:
            blocks = itertools.chain(near, [following], self._rest)
        else:
            # Typed columns are decoded one by one, so starting over with a few is far less work.
            blocks = self._log.repeatable().blocks(self._selection.narrowed(names))
        passed = 0
        for cells in self._within(_FAR, blocks):
            if following is None:
                self._far_rows.append(cells)  # The log is short, and all in memory anyway.
                self.far_share = 1.0
            else:
                kept = np.arange(-passed % _FAR_STRIDE, len(cells), _FAR_STRIDE)
                self._far_rows.append(compact(cells.take(kept), names))
                self.far_share = self._log.share_read(cells)
            yield from up_to([cells], _FAR.most_rows(self._width) - passed)
            passed += len(cells)

    def _within(self, reach: Reach, blocks: Iterable[Cells]) -> Iterator[Cells]:
        rows = size = 0
        for cells in blocks:
            yield cells
            rows += len(cells)
            size += int(cells.spans[-1, :, 1].max() - cells.spans[0, :, 0].min())
            if rows >= reach.most_rows(self._width) or size >= reach.size:
                return


@dataclass
class _Search:
    """The search for one column's first values other than `fillers`."""

    name: str
    fillers: Array
    rows_left: int
    values_left: int = _ENOUGH_VALUES
    found: list[Cells] = field(default_factory=list)

    @staticmethod
    def of(name: str, first_values: Cells) -> "_Search | None":
        if len(first_values) < _ENOUGH_VALUES:
            return _Search(name, _fillers(name), _FAR.rows)
        ids = first_values.ids(name)
        if (ids == ids[0]).all():
            return _Search(name, np.append(_fillers(name), ids[0]), _MAX_ROWS_OF_ONE_VALUE)
        return None

    def goes_on_after(self, cells: Cells) -> bool:
        real = real_cells(cells.slice(0, self.rows_left), self.name, self.fillers)
        if len(real):
            self.found.append(compact(real.slice(0, self.values_left), [self.name]))
        self.rows_left -= len(cells)
        self.values_left -= len(real)
        return self.rows_left > 0 and self.values_left > 0


def _fillers(name: str) -> Array:
    """The IDs of what stands in a column for no value."""
    return _filler_ids(is_named_for_time(name))


@functools.cache
def _filler_ids(of_times: bool) -> Array:
    words = [*_PLACEHOLDERS, *_PLACEHOLDERS_OF_TIMES] if of_times else _PLACEHOLDERS
    return np.concatenate([MISSING_IDS.view(np.int64), text_ids(words)])
