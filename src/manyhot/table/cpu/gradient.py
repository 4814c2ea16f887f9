"""The gradient of a table's touched rows, from backward until it is cleared."""

from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.table.cpu.batch import even_bags, find_distinct
from manyhot.table.cpu.pooling import Pooling
from manyhot.table.cpu.table import Table


@dataclass
class RowGradient:
    """One row of `values` per distinct ID. `rows` holds while the table has these `removals`."""

    fields: Array
    ids: Array
    rows: Array
    values: Array
    removals: int

    def follow(self, table: Table) -> "RowGradient":
        """The same gradient in the table's present row numbers, less the IDs that have left."""
        if self.removals == table.removals:
            return self
        rows = table.find(self.fields, self.ids)
        kept = rows >= 0
        values = self.values[kept].astype(table.rows.dtype, copy=False)
        return RowGradient(self.fields[kept], self.ids[kept], rows[kept], values, table.removals)


def add_up(parts: list[RowGradient], table: Table, threads: int) -> RowGradient:
    """Sum the gradients of several lookups, in their order."""
    parts = [part.follow(table) for part in parts]
    if len(parts) == 1:
        return parts[0]
    fields, ids, rows, values = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("fields", "ids", "rows", "values")
    )
    # This is the backward of a lookup whose IDs are row numbers.
    batch = find_distinct(rows, even_bags(1, 1, len(rows)), threads)
    pooling = Pooling(batch, batch.ids, None, None, values.shape[1], values.dtype, threads)
    source = np.empty(len(batch.ids), np.int64)
    source[batch.inverse[: batch.size]] = np.arange(batch.size)
    _, merged = pooling.merge(values)
    return RowGradient(fields[source], ids[source], batch.ids, merged, table.removals)
