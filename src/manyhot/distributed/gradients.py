"""Clipping and loss scaling that look at every rank's rows, so that all ranks decide alike."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from manyhot.distributed.ranks import all_ranks
from manyhot.nn.dtensor import gathered, is_dtensor
from manyhot.ranks import SINGLE_PROCESS
from manyhot.torch_internals import (
    FOREACH_NORM,
    FOREACH_UNSCALE,
    GradScalerWithVote,
    as_plain_tensors,
)

_NORMS = frozenset({"norm", "linalg_norm", "linalg_vector_norm", FOREACH_NORM})


class ShardGradient(Tensor):
    """The gradient of one rank's rows. It refuses what would take it for the whole table's."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__
        if name in _NORMS or name == FOREACH_UNSCALE:
            raise RuntimeError(
                "this gradient covers one rank's rows of a sharded table, so torch's own clipping "
                "and GradScaler would let the ranks drift apart; use "
                "mh.distributed.clip_grad_norm_ and mh.distributed.GradScaler"
            )
        with as_plain_tensors():
            result = func(*args, **(kwargs or {}))
        is_alias = name == "detach" or func == Tensor.data.__get__  # type: ignore[attr-defined]
        return result.as_subclass(cls) if is_alias else result


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, with the norm taken over all ranks' rows.

    Every rank calls it and gets the same norm. It serves a model that is not sharded as well.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type}")
    grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    shards = [grad for grad in grads if type(grad) is ShardGradient]
    spread = [grad for grad in grads if is_dtensor(grad)]
    replicated = [
        grad for grad in grads if type(grad) is not ShardGradient and not is_dtensor(grad)
    ]
    ranks = all_ranks() if shards else SINGLE_PROCESS
    # The norm of a DTensor is an exchange, so every rank takes part, and rank 0 alone counts it.
    replicated += [gathered(torch.linalg.vector_norm(grad, order)) for grad in spread]
    with as_plain_tensors():
        counted = [x for x in (*shards, *(replicated if ranks.rank == 0 else ())) if x.numel()]
        own = torch.nn.utils.get_total_norm(counted, order, foreach=foreach)
    norms = torch.tensor(ranks.gather("clip_grad_norm_", own.item()), dtype=torch.float64)
    total: Tensor = torch.linalg.vector_norm(norms, order)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"the total norm of the gradients is {total}, so they cannot be clipped")
    if grads:
        total = total.to(grads[0].device, torch.promote_types(grads[0].dtype, torch.float32))
    # One call cannot take both kinds of tensor.
    for are_spread in (False, True):
        kind = [parameter for parameter in parameters if is_dtensor(parameter) == are_spread]
        torch.nn.utils.clip_grads_with_norm_(kind, max_norm, total, foreach)
    return total


class GradScaler(GradScalerWithVote):
    """As `torch.amp.GradScaler`, but an overflow on one rank makes all ranks skip the step.

    `device` defaults to the accelerator if there is one, and otherwise to the CPU.
    """

    def __init__(self, device: str | None = None, *args: Any, **kwargs: Any) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        super().__init__(device or (accelerator.type if accelerator else "cpu"), *args, **kwargs)

    def _agree_on_overflow(self, found_here: bool) -> bool:
        ranks = all_ranks() if dist.is_initialized() else SINGLE_PROCESS
        return any(ranks.gather("GradScaler", found_here))
