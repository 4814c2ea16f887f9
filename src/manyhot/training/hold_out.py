"""Choose the rows that judge a model instead of training it.

Each row gets a priority as it streams past, and the highest are held out. So the choice needs no
count of the rows beforehand, and rows of one priority stay together.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells, excerpt
from manyhot.data.features.schema import Schema
from manyhot.data.features.times import TimeColumn
from manyhot.data.kernels.examples import cross_ids
from manyhot.data.kernels.values import DECIMAL, INTEGER
from manyhot.data.selection import folded
from manyhot.errors import InputError

SHARE = 0.2
MAX_ROWS = 50_000


def parse_hold_out(text: str) -> tuple[str, str | None]:
    """The kind, and its column."""
    kind, _, column = text.partition(":")
    if text not in ("random", "time", "none") and not (kind in ("time", "group") and column):
        raise InputError(
            f"--hold-out must be random, time, time:COLUMN, group:COLUMN or none, not {text!r}"
        )
    return kind, column or None


class HoldOut:
    def __init__(self, text: str, schema: Schema, seed: int) -> None:
        self._kind, self._column = parse_hold_out(text)
        self._random = np.random.default_rng([seed % 2**64, 2])
        self._salt = self._random.integers(2**63)
        read_as = {folded(column.name): column for column in schema.columns}
        known = read_as.get(folded(self._column or ""))
        self._holds_times = known is not None and known.role == "time"
        self._times = TimeColumn(self._column or "", known.date_order if known else None)
        self._rows = 0
        self._highest = np.empty(0)

    def rank(self, cells: Cells, kept: Array) -> Array:
        """The priorities of the rows `kept`, which are the next to be trained on."""
        if self._kind == "random":
            priorities = self._random.random(len(kept))
        elif self._column is None:
            priorities = np.arange(self._rows, self._rows + len(kept), dtype=np.float64)
        else:
            priorities = (self._by_time if self._kind == "time" else self._by_group)(cells)[kept]
        self._rows += len(kept)
        self._highest = np.concatenate([self._highest, priorities])
        if len(self._highest) > 2 * MAX_ROWS:
            self._highest = np.partition(self._highest, -MAX_ROWS)[-MAX_ROWS:]
        return priorities

    def threshold(self) -> float:
        """The lowest rank that is held out."""
        wanted = min(max(int(self._rows * SHARE), 1), MAX_ROWS)
        highest = np.sort(self._highest)[-wanted:]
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
