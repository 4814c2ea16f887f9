"""The gradient of a device table's touched rows, from backward until it is cleared."""

from dataclasses import dataclass

import torch
from torch import Tensor

from manyhot.kernels.gpu import embedding
from manyhot.kernels.gpu.distinct import find_distinct
from manyhot.kernels.gpu.pooling import Pooled
from manyhot.table.gpu.table import DeviceTable


@dataclass
class DeviceGradient:
    """One row of `values` per distinct ID. `rows` holds while the table has these `removals`."""

    fields: Tensor
    ids: Tensor
    rows: Tensor
    values: Tensor
    removals: int

    def follow(self, table: DeviceTable) -> "DeviceGradient":
        """The same gradient in the table's present row numbers, less the IDs that have left."""
        if self.removals == table.removals:
            return self
        rows = table.rows_of(self.fields, self.ids)
        kept = (rows >= 0).nonzero().flatten()
        values = self.values[kept].to(table.pages.dtype)
        return DeviceGradient(self.fields[kept], self.ids[kept], rows[kept], values, table.removals)


def add_up(parts: list[DeviceGradient], table: DeviceTable, field_count: int) -> DeviceGradient:
    """Sum the gradients of several lookups: by ID, since row numbers may differ between runs."""
    parts = [part.follow(table) for part in parts]
    if len(parts) == 1:
        return parts[0]
    fields, ids, rows, values = (
        torch.cat([getattr(part, name) for part in parts])
        for name in ("fields", "ids", "rows", "values")
    )
    distinct = find_distinct(fields, ids, field_count)
    count = int(distinct.in_use)
    starts, merged = distinct.starts[: count + 1], values.new_empty(count, values.shape[1])
    embedding.merge(values, None, None, Pooled(None, None), starts, distinct.order, merged)
    keys = distinct.fields[:count], distinct.ids[:count], rows[distinct.order[starts[:-1]]]
    return DeviceGradient(*keys, merged, table.removals)
