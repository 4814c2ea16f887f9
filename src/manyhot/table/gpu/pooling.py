"""One lookup's arithmetic on a device: rows into bags, and the bags' gradient back."""

from typing import NamedTuple

import torch
from torch import Tensor

from manyhot.bags import WEIGHTED_MODES, check_offsets
from manyhot.kernels.cpu.index import PADDING
from manyhot.kernels.gpu import embedding, pooling
from manyhot.kernels.gpu.distinct import Distinct
from manyhot.table.gpu.gradient import DeviceGradient
from manyhot.table.gpu.table import DeviceTable, Found


class Bags(NamedTuple):
    """The bags' `offsets`, and for each ID the number of its bag and its field."""

    offsets: Tensor
    numbers: Tensor
    fields: Tensor


def even_bags(samples: int, fields: int, length: int, device: torch.device) -> Bags:
    offsets = torch.arange(samples * fields + 1, device=device) * length
    numbers = torch.arange(samples * fields * length, device=device) // max(length, 1)
    return Bags(offsets, numbers, (numbers % fields).int())


def uneven_bags(offsets: Tensor, fields: int, size: int) -> Bags:
    """The offsets are checked, which waits for the device, and copied."""
    offsets = offsets.clone()
    check_offsets("offsets", offsets, size)
    numbers = torch.searchsorted(offsets[1:], torch.arange(size, device=offsets.device), right=True)
    return Bags(offsets, numbers, (numbers % fields).int())


class Pooling:
    """`rows` has each ID's row, or a negative number. A `mode` of None gives one row per ID."""

    def __init__(
        self,
        table: DeviceTable,
        bags: Bags,
        rows: Tensor,
        mode: str | None,
        weights: Tensor | None,
        *,
        padded: bool,
    ) -> None:
        self._table, self._bags, self._rows, self._mode = table, bags, rows, mode
        self._weights, self._pooled = weights, pooling.Pooled(None, None)
        self._padding = rows == PADDING if padded and mode in WEIGHTED_MODES else None
        if self._padding is not None and weights is not None:
            self._weights = weights.masked_fill(self._padding, 0)
        elif self._padding is not None and mode != "sum":
            self._weights = (~self._padding).to(table.pages.dtype)

    def pool(self, shape: tuple[int, ...]) -> Tensor:
        """Read the table's first columns. The result is no view, so it may change in place."""
        width = shape[-1]
        if self._mode is None:
            return self._table.pages.read(self._rows.view(shape[:-1]), slice(0, width))
        source = self._table.pages.source(self._rows)
        terms = source, self._weights, self._bags.offsets, len(self._rows)
        self._pooled = pooling.prepare(*terms, width, self._mode)
        out = source.memory.new_empty(shape)
        pooling.pool_rows(*terms, self._pooled, out.view(-1, width))
        return out

    def row_gradient(self, distinct: Distinct, found: Found, grad: Tensor) -> DeviceGradient:
        count, bags = len(found.rows), None if self._mode is None else self._bags.numbers
        merged = grad.new_empty(count, grad.shape[1])
        occurrences = distinct.starts[: count + 1], distinct.order
        embedding.merge(grad, bags, self._weights, self._pooled, *occurrences, merged)
        parts = [found.fields, found.ids, found.rows, merged]
        if found.rowless:
            kept = torch.nonzero_static(found.rows >= 0, size=count - found.rowless).flatten()
            parts = [x[kept] for x in parts]
        fields, ids, rows, values = parts
        return DeviceGradient(fields, ids, rows, values, self._table.removals)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        assert self._weights is not None and self._mode is not None
        source, out = self._table.pages.source(self._rows), grad.new_empty(len(self._rows))
        terms = self._weights, self._bags.offsets, self._mode, self._pooled.scales
        pooling.weight_gradient(source, *terms, grad, out)
        return out if self._padding is None else out.masked_fill_(self._padding, 0)
