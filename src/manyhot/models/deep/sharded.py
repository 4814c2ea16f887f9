"""A deep model on several ranks. Its steps are those that one process would take on these rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.data.batch import Batch, own_rows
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


def run_shared(run: Callable[[Batch], Tensor], batch: Batch, ranks: Ranks) -> Tensor:
    """`run` on this rank's rows of a batch in common, with a result for every row."""
    chosen, own = own_rows(batch)
    outputs: Tensor = Shared.apply(run(own), torch.from_numpy(chosen), len(batch), ranks)  # type: ignore[no-untyped-call]
    return outputs
