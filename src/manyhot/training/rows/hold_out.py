"""Choose the rows that judge a model instead of training it.

Each row gets a priority as it streams past, and the highest are held out. So the choice needs no
count of the rows beforehand, and rows of one priority stay together.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells, excerpt
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn
from manyhot.data.kernels.examples import cross_ids
from manyhot.data.kernels.values import DECIMAL, INTEGER
from manyhot.data.selection import folded
from manyhot.errors import InputError
from manyhot.ranks import Ranks
from manyhot.training.options import parse_hold_out

# The share that is held out, up to so many rows. More would only slow each validation.
SHARE = 0.2
MAX_ROWS = 50_000
# Each use of the seed has a number, so that its random numbers are its own.
_HOLDING_OUT = 2
# As a share of the log, it orders the rows of a block and never two blocks.
_ONE_RECORD = 2.0**-50
# As a share of a time, under a second: it orders the rows of one date.
_BLUR = 2.0**-32
_BEFORE_ALL_TIMES = -(2.0**64)
# Places are squeezed below 1, with half of that range for this many rows.
_HALF_OF_PLACES = 2**18


class HoldOut:
    """The choice of held-out rows. Under several ranks, it takes the highest rows of them all."""

    def __init__(
        self, text: str, schema: Schema, seed: int, ranks: Ranks, *, by_place: bool
    ) -> None:
        """`by_place`, rows that no time tells apart go by their order, and not at random."""
        self._by_place = by_place
        self._kind, self._column = parse_hold_out(text)
        self._ranks = ranks
        self._random = np.random.default_rng([seed % 2**64, _HOLDING_OUT])
        self._salt = self._random.integers(2**63)
        if ranks.rank:
            self._random = np.random.default_rng([seed % 2**64, _HOLDING_OUT, ranks.rank])
        read_as = {folded(column.name): column for column in schema.columns}
        known = read_as.get(folded(self._column or ""))
        self._holds_times = known is not None and known.role == "time"
        order = known.date_order if known else None
        self._times = TimeColumn(Column(self._column or "", "time", date_order=order, zone="UTC"))
        self._rows = 0
        self._highest = np.empty(0)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads, be they features or not."""
        return [] if self._column is None else [self._column]

    def priorities(self, batch: Batch, cells: Cells, kept: Array) -> Array:
        """The priorities of the next rows to be trained on: the rows `kept` of the cells."""
        if self._column is not None:
            by_column = self._by_time if self._kind == "time" else self._by_group
            return self._noted(by_column(cells)[kept])
        if not self._by_place:
            return self.drawn_priorities(batch)
        if self._ranks.size > 1:
            # No rank knows how many rows the others have had, but each knows its place in the log.
            places = cells.share_read + cells.records[kept] * _ONE_RECORD
        else:
            numbers = np.arange(self._rows, self._rows + len(kept))
            places = numbers / (numbers + _HALF_OF_PLACES)
        return self._noted(self._after_times(batch, places))

    def drawn_priorities(self, batch: Batch) -> Array:
        """Random priorities, which need no cells. A hold-out by time puts the clock first."""
        return self._noted(self._after_times(batch, self._random.random(len(batch))))

    def _after_times(self, batch: Batch, shares: Array) -> Array:
        if self._kind != "time" or batch.times is None:
            return shares
        times = np.nan_to_num(batch.times, nan=_BEFORE_ALL_TIMES)
        blurred: Array = times + _BLUR * np.maximum(np.abs(times), 1) * shares
        return blurred

    def _noted(self, priorities: Array) -> Array:
        self._rows += len(priorities)
        self._highest = np.concatenate([self._highest, priorities])
        if len(self._highest) > 2 * MAX_ROWS:
            self._highest = np.partition(self._highest, -MAX_ROWS)[-MAX_ROWS:]
        return priorities

    def threshold(self) -> float:
        """The lowest priority that is held out."""
        wanted = min(max(int(self._ranks.total(self._rows) * SHARE), 1), MAX_ROWS)
        highest = np.sort(self._ranks.all_gather("the hold-out", self._highest))[-wanted:]
        # Any number of rows may tie for the last place, so they are left out if the rest will do.
        above = highest[highest > highest[0]]
        return float(
            above[0] if 0 < len(above) < wanted - 1 and 2 * len(above) >= wanted else highest[0]
        )

    def nothing_left(self) -> InputError:
        cause = "there are too few rows"
        if self._column is not None:
            what = "times or numbers" if self._kind == "time" else "values"
            cause = f"column {excerpt(self._column)} has too few different {what}"
        return InputError(f"--hold-out leaves no rows to train on, since {cause}")

    def _by_time(self, cells: Cells) -> Array:
        """A row with no time is never held out."""
        assert self._column is not None
        kinds, priorities, _ = cells.numbers(self._column)
        is_number = ((kinds == INTEGER) | (kinds == DECIMAL)) & (not self._holds_times)
        if not is_number.all():
            priorities = np.where(is_number, priorities, self._times.seconds(cells))
        return np.where(np.isnan(priorities), -np.inf, priorities)

    def _by_group(self, cells: Cells) -> Array:
        assert self._column is not None
        ids = cells.numbers(self._column)[2]
        cross_ids(np.full(len(ids), self._salt), ids, ids)
        return ids.astype(np.float64)
