"""One lookup's arithmetic on a GPU: rows into bags, and the bags' gradient back."""

from dataclasses import replace

import torch
from torch import Tensor

from manyhot.bags import WEIGHTED_MODES
from manyhot.kernels.cpu.index import PADDING
from manyhot.kernels.gpu import embedding, pooling
from manyhot.kernels.gpu.pooling import Pooled, RowSource
from manyhot.kernels.gpu.sums import Shares
from manyhot.table.backend import BaggedIds


class GpuPooling:
    """Pools a `RowSource` with an entry for each ID. A `mode` of None gives one row per ID."""

    def __init__(self, bagged: BaggedIds, mode: str | None, weights: Tensor | None) -> None:
        if weights is not None and torch.is_grad_enabled():
            # The caller may fill these anew before the step, which is when they are read.
            weights = weights.clone()
            if bagged.offsets is not None:
                bagged = replace(bagged, offsets=bagged.offsets.clone())
        self._bagged = bagged
        self._mode = mode
        self._weights = weights
        self._pooled = Pooled(None, None)

    def pool(self, source: RowSource, shape: tuple[int, ...], *, has_padding: bool) -> Tensor:
        """Read the source's first columns. The result is no view, so it may change in place."""
        bagged = self._bagged
        if self._mode is None:
            out = source.memory.new_empty(shape)
            embedding.pool_bags(source, None, None, 1, "sum", out)
            return out
        longest = bagged.length if bagged.offsets is None else bagged.longest
        if self._mode in WEIGHTED_MODES and longest <= embedding.LONGEST_BAG:
            out = source.memory.new_empty(shape)
            bags = bagged.offsets, bagged.length
            scales = embedding.pool_bags(source, self._weights, *bags, self._mode, out)
            self._pooled = Pooled(scales, None)
            return out
        return self._pool_in_pieces(source, shape, self._mode, has_padding)

    def shares(self, grad: Tensor, bags: Tensor | None) -> Shares:
        """`bags` has the bag of each ID, where they are uneven."""
        if self._mode is None:
            return Shares(grad)
        return Shares(grad, bags, max(self._bagged.length, 1), self._weights, *self._pooled)

    def weight_gradient(self, source: RowSource, grad: Tensor) -> Tensor:
        assert self._weights is not None and self._mode is not None and source.places is not None
        grad = grad.view(-1, grad.shape[-1]).to(source.real)
        padding = source.places == PADDING
        weights = self._weights.masked_fill(padding, 0)
        out = torch.empty_like(weights)
        offsets = self._offsets()
        pooling.weight_gradient(
            source, weights, offsets, self._mode, self._pooled.scales, grad, out
        )
        return out.masked_fill_(padding, 0)

    def _offsets(self) -> Tensor:
        bagged = self._bagged
        if bagged.offsets is not None:
            return bagged.offsets
        bags = bagged.samples * bagged.fields
        return torch.arange(bags + 1, device=bagged.ids.device) * bagged.length

    def _pool_in_pieces(
        self, source: RowSource, shape: tuple[int, ...], mode: str, has_padding: bool
    ) -> Tensor:
        assert source.places is not None
        weights = self._weights
        # A weight of zero takes an entry out of its bag. The other modes' kernels see its place.
        if has_padding and weights is not None:
            weights = weights.masked_fill(source.places == PADDING, 0)
        elif has_padding and mode in ("mean", "sqrtn"):
            weights = (source.places != PADDING).to(source.real)
        out = source.memory.new_empty(shape, dtype=source.real)
        offsets = self._offsets()
        size = len(source.places)
        width = shape[-1]
        self._pooled = pooling.prepare(source, weights, offsets, size, width, mode)
        pooling.pool_rows(source, weights, offsets, size, self._pooled, out.view(-1, width))
        return out.to(source.memory.dtype)
