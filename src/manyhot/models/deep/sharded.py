"""A deep model on several ranks. Its steps are those that one process would take on these rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.ranks import Ranks


class Shared(torch.autograd.Function):
    """The outputs of all ranks' rows, from each rank's own."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, chosen: Tensor, length: int, ranks: Ranks) -> Tensor:
        ctx.chosen, ctx.size = chosen, ranks.size
        outputs = np.zeros((length, *own.shape[1:]), np.float32)
        outputs[chosen.numpy()] = own.numpy(force=True)
        return torch.from_numpy(ranks.all_reduce(outputs))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # The loss is a sum over all rows, but sharding averages gradients over the ranks.
        return grad[ctx.chosen] * ctx.size, None, None, None


def of_all_ranks(own: Tensor, chosen: Array, length: int, ranks: Ranks) -> Tensor:
    """The outputs for a batch in common, given those for the rows `chosen` by this rank."""
    outputs: Tensor = Shared.apply(own, torch.from_numpy(chosen), length, ranks)  # type: ignore[no-untyped-call]
    return outputs
