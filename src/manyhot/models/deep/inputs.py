"""A batch of rows as a network takes it. This needs nothing of the network, so it can run ahead."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.kernels.examples import sort_into_bags
from manyhot.nn.inputs import ListedIds
from manyhot.ragged import Ragged
from manyhot.ranks import Ranks


class Inputs(NamedTuple):
    """A `batch`, and the arguments of `forward` for those of its rows that are `chosen`, or all."""

    batch: Batch
    chosen: Array | None
    ids: Ragged
    factors: Tensor | None

    def on(self, device: torch.device) -> tuple[Ragged, Tensor | None]:
        if self.ids.device == device:
            return self.ids, self.factors
        return self.ids.to(device), None if self.factors is None else self.factors.to(device)

    def of_all_ranks(self, own: Tensor, ranks: Ranks) -> Tensor:
        """The whole batch's outputs, from this rank's. A step is then that of one process."""
        if self.chosen is None:
            return own
        outputs: Tensor = _AllOutputs.apply(own, self.chosen, len(self.batch), ranks)  # type: ignore[no-untyped-call]
        return outputs


class _AllOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, chosen: Array, length: int, ranks: Ranks) -> Tensor:
        ctx.chosen, ctx.size = torch.from_numpy(chosen), ranks.size
        return torch.from_numpy(ranks.fill_in(own.numpy(force=True), chosen, length))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # The loss is a sum over all rows, but sharding averages gradients over the ranks.
        return grad[ctx.chosen] * ctx.size, None, None, None


def inputs_for(batch: Batch, fields: int, *, is_shared: bool, for_cpu_tables: bool) -> Inputs:
    """A batch that `is_shared` has rows of other ranks too."""
    chosen, own = batch.own_rows() if is_shared else (None, batch)
    bags = np.zeros(len(own) * fields + 1, np.int64)
    ids = np.empty_like(own.ids)
    values = np.empty_like(own.values)
    sort_into_bags(own.offsets, (own.fields, own.ids, own.values), fields, bags, ids, values)
    form = ListedIds if for_cpu_tables else Ragged
    ragged = form(torch.from_numpy(ids), torch.from_numpy(bags), (len(own), fields))
    factors = None if (values == 1).all() else torch.from_numpy(values)
    return Inputs(batch, chosen, ragged, factors)
