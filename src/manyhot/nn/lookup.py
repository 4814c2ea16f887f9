"""One lookup of a table, and its place in autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from manyhot.kernels.cpu.index import COUNT, READ, REFRESH
from manyhot.nn.inputs import Request
from manyhot.nn.parameter import TableParameter
from manyhot.nn.replay import is_replay
from manyhot.nn.supervision import note_unheld
from manyhot.table.cpu.batch import even_bags, find_distinct, uneven_bags
from manyhot.table.cpu.pooling import Pooling
from manyhot.table.cpu.table import Table
from manyhot.torch_internals import backward_reaches, backward_retains_graph, outside_graphs


def look_up(
    parameter: TableParameter,
    request: Request,
    mode: str | None,
    weights: Tensor | None,
    training: bool,
) -> Tensor:
    """Pool the request's bags, or with no `mode` give a row for each ID."""
    table, trainable, action = parameter.table, parameter.requires_grad, READ
    if training and trainable and not is_replay() and not torch.is_inference_mode_enabled():
        # IDs that are being trained must not look idle, even while nothing is counted.
        action = COUNT if table.counting else REFRESH
    with table.lock:
        if weights is not None:
            weights = weights.to(table.dtype).contiguous()
        terms = request, action, mode, None if weights is None else weights.detach()
        lookup: Any
        if isinstance(table.core, Table):
            lookup = HostLookup(parameter, *terms)
        else:
            lookup = table.placement.device_lookup(parameter, table.core, *terms)
        out: Tensor = lookup.pool((*request.shape, table.dim))
        if torch.is_grad_enabled() and (trainable or weights is not None):
            witness = (
                None if out.is_cpu or parameter.optimizers or not trainable else _witness(parameter)
            )
            out = _Lookup.apply(parameter, weights, witness, lookup, [out])  # type: ignore[no-untyped-call]
        return out


class HostLookup:
    """Finds a request's rows in a table on the CPU. Gradients are matrices, a row per result."""

    def __init__(
        self,
        parameter: TableParameter,
        request: Request,
        action: int,
        mode: str | None,
        weights: Tensor | None,
    ) -> None:
        table, ids, threads = parameter.table, request.ids.numpy(), torch.get_num_threads()
        if request.offsets is None:
            bags = even_bags(request.samples, request.fields, request.length)
        else:
            bags = uneven_bags(request.offsets.numpy(), request.fields, len(ids))
        batch = find_distinct(ids, bags, threads)
        self.unchanged = self._found = found = table.placement.find(table, batch, action, threads)
        factors, dtype = None if weights is None else weights.numpy(), found.matrix.dtype
        self._pooling = Pooling(batch, found.rows, mode, factors, table.dim, dtype, threads)

    def pool(self, shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(self._pooling.pool(self._found.matrix).reshape(shape))

    def weight_gradient(self, grad: Tensor) -> Tensor:
        incoming = grad.numpy(force=True)
        return torch.from_numpy(self._pooling.weight_gradient(self._found.matrix, incoming))

    def backward(self, parameter: TableParameter, grad: Tensor) -> None:
        self._found.backward(parameter, self._pooling, grad.numpy(force=True))


def _witness(parameter: TableParameter) -> Tensor:
    """A GPU's backward runs on another thread, but this CPU tensor's hook on the caller's."""
    witness = torch.zeros((), device="cpu", requires_grad=True)
    witness.register_hook(lambda _: note_unheld(parameter))  # type: ignore[no-untyped-call]
    return witness


class _Lookup(torch.autograd.Function):
    """Backward hands the rows' gradient to the parameter itself, since its shape is not known."""

    @staticmethod
    def forward(
        ctx: Any,
        parameter: TableParameter,
        weights: Tensor | None,
        witness: Tensor | None,
        lookup: Any,
        out: list[Tensor],
    ) -> Tensor:
        ctx.parameter, ctx.lookup = parameter, lookup
        ctx.save_for_backward(weights)
        return out[0]

    @staticmethod
    @outside_graphs
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # This raises if the weights were changed in place, or on a second backward.
        _ = ctx.saved_tensors
        table, lookup, weights_grad = ctx.parameter.table, ctx.lookup, None
        with table.lock:
            lookup.unchanged.check(values_needed=ctx.needs_input_grad[1])
            incoming = grad.contiguous().view(-1, table.dim)
            if ctx.needs_input_grad[1]:
                weights_grad = lookup.weight_gradient(incoming)
            # `autograd.grad` and `backward(inputs=...)` may come here for the weights alone.
            if ctx.needs_input_grad[0] and backward_reaches(ctx.next_functions[0][0]):
                lookup.backward(ctx.parameter, incoming)
        if not backward_retains_graph():
            del ctx.lookup
        witness_grad = torch.zeros((), device="cpu") if ctx.needs_input_grad[2] else None
        return None, weights_grad, witness_grad, None, None
