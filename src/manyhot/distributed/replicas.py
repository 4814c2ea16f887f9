"""The dense parameters of a sharded model, which every rank holds and DDP keeps alike."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from manyhot.distributed.ranks import all_ranks
from manyhot.nn.parameter import TableParameter, split_parameters
from manyhot.torch_internals import hide_from_ddp


def hide_tables_from_ddp(model: nn.Module) -> None:
    """Let a DDP round this model take its dense parameters alone."""
    named = model.named_parameters(remove_duplicate=False)
    hide_from_ddp(model, [name for name, parameter in named if type(parameter) is TableParameter])


class Replicas:
    """A model's DDP, which stands behind its own `forward` so that its names stay."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        dense = split_parameters(model)[1]
        self._trained = [parameter for parameter in dense if parameter.requires_grad]
        self._averaged = True
        self._ddp: DistributedDataParallel | None = None
        if not self._trained:
            # DDP refuses such a model.
            for tensor in (*dense, *model.buffers()):
                all_ranks().broadcast(tensor.detach())
            return
        inner = _Inner(model, model.forward)
        hide_tables_from_ddp(inner)
        self._ddp = DistributedDataParallel(inner, **options)
        model.forward = self._forward
        self._expected = False
        for parameter in self._trained:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)  # type: ignore[no-untyped-call]

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """As DDP's: the dense gradients of passes in here are averaged with the next pass's."""
        return self._ddp.no_sync() if self._ddp else contextlib.nullcontext()

    def check_averaged(self) -> None:
        averaged = self._averaged
        self._averaged = True
        self._expected = False
        if not averaged:
            raise RuntimeError(
                "the dense gradients were not averaged over the ranks. Compute the loss by calling "
                "the sharded model itself, not only its parts or other methods, and run the last "
                "pass before a step outside no_sync()"
            )

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self._ddp
        if torch.is_grad_enabled():
            self._expected = self._ddp.require_backward_grad_sync
        return self._ddp(*args, **kwargs)

    def _note_gradient(self, _: torch.Tensor) -> None:
        self._averaged = self._expected


class _Inner(nn.Module):
    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.forward = forward
