"""The table of what a linear model believes of each ID's weight, from which rows borrow."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.buffers import recycled
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import load, prefetch, store
from manyhot.kernels.cpu import index
from manyhot.models.linear.keys import Keys
from manyhot.models.linear.layout import ABSENT
from manyhot.models.settings import Settings
from manyhot.table.cpu.table import Table

# The column in which a training of several passes keeps what was known before it.
EARLIER = "earlier"
_AHEAD = 64
_GROWTH = 1.25


@dataclass(frozen=True)
class Claim:
    """Some rows, their distinct IDs, and those IDs' rows in the table.

    Among `values`, a feature that came before its ID was admitted has 0.
    """

    batch: Batch
    keys: Keys
    rows: Array
    values: Array


class BeliefTable:
    """Evidence and precision by ID, in one process. `more` columns are lent along with them.

    One thread may `claim` while another reads and writes the rows of earlier claims.
    """

    def __init__(self, outputs: int, settings: Settings, more: Mapping[str, int]) -> None:
        self.columns = {"evidence": outputs, "precision": outputs, **more}
        self._width = sum(self.columns.values())
        self._absent = np.zeros(self._width, np.float32)
        self._absent[outputs : 2 * outputs] = ABSENT
        self._moving_rows = threading.Lock()
        self.table = Table(
            self.columns,
            entry=settings.entry_rule(),
            max_rows=settings.max_rows,
            seed=settings.seed,
        )

    def claim(self, batch: Batch, keys: Keys, *, counting: bool) -> Claim:
        table, values = self.table, batch.values
        if counting and (needed := table.next_row + len(keys.ids)) > len(table.rows):
            with self._moving_rows:
                table.reserve_rows(int(needed * _GROWTH))
        if counting and table.entry is not None:
            # One occurrence at a time, so that the result does not depend on the batches.
            values = values * (table.admit(batch.fields, batch.ids) >= 0)
            counting = False
        rows = self.find(keys.fields, keys.ids, keys.repeats, counting=counting)
        return Claim(batch, keys, rows, values)

    def write(self, rows: Array, beliefs: Array) -> None:
        with self._moving_rows:
            _write_rows(self.table.rows, rows, beliefs)

    def add(self, rows: Array, changes: Array) -> None:
        """The rows need not be distinct."""
        _add_to_rows(self.table.rows, rows, changes)

    def find(self, fields: Array, ids: Array, repeats: Array, *, counting: bool) -> Array:
        action = index.COUNT if counting else index.READ
        return self.table.look_up(fields, ids, repeats, action=action)

    def read(self, rows: Array) -> Array:
        beliefs = recycled((len(rows), self._width), np.float32)
        with self._moving_rows:
            _read_rows(self.table.rows, rows, self._absent, beliefs)
        return beliefs

    def split(self, beliefs: Array) -> tuple[Array, Array]:
        """Their evidence and their precision."""
        columns = self.table.columns
        return beliefs[:, columns["evidence"]], beliefs[:, columns["precision"]]

    def keep_earlier(self) -> None:
        """Note what is known now, so that `discount` leaves it whole."""
        self.table.change_columns(self.columns | {EARLIER: self._width}, {})
        rows = self._used_rows()
        rows[:, self.table.columns[EARLIER]] = rows[:, : self._width]

    def drop_earlier(self) -> None:
        if EARLIER in self.table.columns:
            self.table.change_columns(self.columns, {})

    def discount(self, share: float) -> None:
        """Keep only this share of what the present training has added."""
        rows = self._used_rows()
        beliefs = rows[:, : self._width]
        if EARLIER not in self.table.columns:
            beliefs *= np.float32(share)
            return
        earlier = rows[:, self.table.columns[EARLIER]]
        beliefs -= earlier
        beliefs *= np.float32(share)
        beliefs += earlier

    def _used_rows(self) -> Array:
        return self.table.rows[: self.table.next_row]


@kernel
def _read_rows(matrix: Array, rows: Array, absent: Array, beliefs: Array) -> None:
    for i in range(len(rows)):
        _prefetch_ahead(matrix, rows, i)
        _copy(matrix[np.uint64(rows[i])] if rows[i] >= 0 else absent, beliefs[i], len(absent))


@kernel
def _write_rows(matrix: Array, rows: Array, beliefs: Array) -> None:
    for i in range(len(rows)):
        _prefetch_ahead(matrix, rows, i)
        if rows[i] >= 0:
            _copy(beliefs[i], matrix[np.uint64(rows[i])], beliefs.shape[1])


@kernel
def _add_to_rows(matrix: Array, rows: Array, changes: Array) -> None:
    for i in range(len(rows)):
        _prefetch_ahead(matrix, rows, i)
        if rows[i] >= 0:
            for column in range(np.uint64(changes.shape[1])):
                matrix[np.uint64(rows[i]), column] += changes[i, column]


@inline
def _prefetch_ahead(matrix: Array, rows: Array, i: int) -> None:
    width = matrix.shape[1]
    start = rows[np.uint64(min(i + _AHEAD, len(rows) - 1))] * width
    prefetch(matrix, start)
    prefetch(matrix, start + width - 1)


@inline
def _copy(source: Array, target: Array, width: int) -> None:
    """In pairs, since an evidence has its precision. Rows are too short for the compiler's way."""
    for at in range(0, width - 1, 2):
        store(target, at, load(source, at, 2))
    target[np.uint64(width - 1)] = source[np.uint64(width - 1)]
