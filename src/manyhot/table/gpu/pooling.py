"""One lookup's arithmetic on a GPU: rows into bags, and the bags' gradient back."""

import torch
from torch import Tensor

from manyhot.bags import WEIGHTED_MODES
from manyhot.kernels.gpu import embedding, pooling
from manyhot.kernels.gpu.distinct import SortedIds
from manyhot.kernels.gpu.pooling import Pooled, Source
from manyhot.table.gpu.bags import GpuBags


class GpuPooling:
    """Pools a `Source` with an entry for each ID. A `mode` of None gives one row per ID.

    `padding` flags the entries that are the padding ID. `dtype` is that of the arithmetic.
    """

    def __init__(
        self,
        bags: GpuBags,
        mode: str | None,
        weights: Tensor | None,
        padding: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        self._bags = bags
        self._mode = mode
        self._dtype = dtype
        self._pooled = Pooled(None, None)
        # A weight of zero takes an entry out of its bag. The other modes' kernels see its place.
        self._padding = padding if mode in WEIGHTED_MODES else None
        self._weights = weights
        if self._padding is not None and weights is not None:
            self._weights = weights.masked_fill(self._padding, 0)
        elif self._padding is not None and mode != "sum":
            self._weights = (~self._padding).to(dtype)

    def pool(self, source: Source, shape: tuple[int, ...]) -> Tensor:
        """Read the source's first columns. The result is no view, so it may change in place."""
        width = shape[-1]
        if self._mode is None:
            out = source.memory.new_empty(shape)
            embedding.gather(source, out.view(-1, width))
            return out
        out = source.memory.new_empty(shape, dtype=source.real)
        offsets = self._bags.offsets
        size = len(self._bags.numbers)
        self._pooled = pooling.prepare(source, self._weights, offsets, size, width, self._mode)
        pooling.pool_rows(source, self._weights, offsets, size, self._pooled, out.view(-1, width))
        return out.to(source.memory.dtype)

    def merge(self, grad: Tensor, distinct: SortedIds, count: int) -> Tensor:
        """The gradient of each of the `count` distinct IDs."""
        grad = self._as_matrix(grad)
        bags = None if self._mode is None else self._bags.numbers
        starts = distinct.starts[: count + 1]
        merged = grad.new_empty(count, grad.shape[1])
        embedding.merge(grad, bags, self._weights, self._pooled, starts, distinct.order, merged)
        return merged

    def weight_gradient(self, source: Source, grad: Tensor) -> Tensor:
        assert self._weights is not None and self._mode is not None
        grad = self._as_matrix(grad)
        out = grad.new_empty(len(self._weights))
        pooling.weight_gradient(
            source, self._weights, self._bags.offsets, self._mode, self._pooled.scales, grad, out
        )
        return out if self._padding is None else out.masked_fill_(self._padding, 0)

    def _as_matrix(self, grad: Tensor) -> Tensor:
        return grad.view(-1, grad.shape[-1]).to(self._dtype)
