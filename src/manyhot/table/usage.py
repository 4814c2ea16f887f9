"""How a table has been used since it was made or loaded."""

import numpy as np

from manyhot.arrays import Array
from manyhot.table.backend import Backend
from manyhot.table.base import BaseTable


class Usage:
    """Counts for each of a table's `fields`. Lookups add to `tally`, on the table's device."""

    def __init__(self, backend: Backend, fields: Array) -> None:
        self._fields = fields
        self._backend = backend
        self.tally = backend.new_tally(fields)
        self._on_earlier_backends = np.zeros((len(fields), 2), np.int64)
        self._evicted = np.zeros(len(fields), np.int64)
        # Admissions follow from the number of rows, so lookups need not count them.
        self._rows_at_start = self._rows_in(backend.core)

    def move_to(self, backend: Backend) -> None:
        self._on_earlier_backends = self._totals()
        self._backend = backend
        self.tally = backend.new_tally(self._fields)

    def note_evicted(self, fields: Array, counts: Array | int) -> None:
        """Count this many rows in each of these fields as gone."""
        np.add.at(self._evicted, self._fields.searchsorted(fields), counts)

    def report(self, table: BaseTable, field: int | None) -> dict[str, int]:
        chosen = slice(None) if field is None else self._fields == field
        lookups, hits = self._totals()[chosen].sum(0).tolist()
        evicted = int(self._evicted[chosen].sum())
        growth = table.size(field, admitted=True) - int(self._rows_at_start[chosen].sum())
        return {"lookups": lookups, "hits": hits, "admitted": growth + evicted, "evicted": evicted}

    def _totals(self) -> Array:
        return self._on_earlier_backends + self._backend.read_tally(self.tally)

    def _rows_in(self, table: BaseTable) -> Array:
        if len(self._fields) == 1 or len(table) == 0:
            return np.full(len(self._fields), len(table))
        rows = np.zeros(len(self._fields), np.int64)
        for slots in table.slots(admitted=True):
            rows += np.bincount(self._fields.searchsorted(slots["tag"] - 1), minlength=len(rows))
        return rows
