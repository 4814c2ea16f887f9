"""Operators that graphs can hold, and that cost little outside graphs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from manyhot.torch_internals import has_own_memory, operators_are_watched

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Operator:
    """A function on tensors, registered with torch as `manyhot::NAME`.

    Torch's dispatcher takes longer than a kernel does on a small input, and imports torch's
    compiler at its first call. So a call goes through it only where `needs_dispatcher` says so.
    """

    def __init__(self, name: str, function: Callable[..., Any], mutates: tuple[str, ...]) -> None:
        self._name = name
        self._function = function
        self._differentiable: Callable[..., Any] | None = None
        # Every operator reads values on the host, which a CUDA graph cannot replay.
        self.registered = torch.library.custom_op(
            f"manyhot::{name}", function, mutates_args=mutates, tags=[torch.Tag.cudagraph_unsafe]
        )

    def register_fake(self, fake: Callable[..., Any]) -> None:
        """`fake` returns empty results of the right shapes."""
        self.registered.register_fake(fake)

    def register_autograd(self, gradients: Callable[..., Any], save: Callable[..., None]) -> None:
        """`save(ctx, inputs, output)` keeps what `gradients(ctx, *output_gradients)` needs."""
        self.registered.register_autograd(gradients, setup_context=save)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._function(*inputs)
            save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        node: Any = type(self._name, (torch.autograd.Function,), methods)
        self._differentiable = node.apply

    def __call__(self, *arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if needs_dispatcher(tensors):
            return self.registered(*arguments)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            # Without a formula, the dispatcher records a node that says so in backward.
            return (self._differentiable or self.registered)(*arguments)
        return self._function(*arguments)


def operator(name: str, *, mutates: tuple[str, ...] = ()) -> Callable[..., Operator]:
    """Declare an `Operator`. Its function tells autograd of what it `mutates`."""
    return lambda function: Operator(name, function, mutates)


def needs_dispatcher(tensors: Iterable[Tensor]) -> bool:
    """Whether something besides autograd must see the call, or a kernel cannot read a tensor."""
    if torch.compiler.is_compiling() or operators_are_watched():
        return True
    for x in tensors:  # noqa: SIM110, as `any` would double the time
        if type(x) not in _PLAIN_TYPES or not has_own_memory(x):
            return True
    return False
