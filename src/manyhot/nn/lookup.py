"""One lookup of a table, and its place in autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from manyhot.kernels.cpu.index import COUNT, READ, REFRESH
from manyhot.nn.inputs import Request
from manyhot.nn.parameter import TableParameter
from manyhot.nn.placement import Found
from manyhot.nn.replay import is_replay
from manyhot.nn.table import outside_graphs
from manyhot.table.batch import find_distinct
from manyhot.table.pooling import Pooling


def look_up(
    parameter: TableParameter,
    request: Request,
    mode: str | None,
    weights: Tensor | None,
    training: bool,
) -> Tensor:
    """Pool the request's bags, or with no `mode` give a row for each ID."""
    table, threads = parameter.table, torch.get_num_threads()
    trainable, action = parameter.requires_grad, READ
    if training and trainable and not is_replay() and not torch.is_inference_mode_enabled():
        # IDs that are being trained must not look idle, even while nothing is counted.
        action = COUNT if table.counting else REFRESH
    batch = find_distinct(request.ids, request.bags, threads)
    with table.lock:
        found = table.placement.find(table, batch, action, threads)
        factors = None
        if weights is not None:
            weights = weights.to(table.dtype).contiguous()
            factors = weights.numpy(force=True)
        pooling = Pooling(batch, found.rows, mode, factors, table.dim, found.matrix.dtype, threads)
        out = torch.from_numpy(pooling.pool(found.matrix).reshape(*request.shape, table.dim))
        if not torch.is_grad_enabled() or not (trainable or weights is not None):
            return out
        recorded: Tensor = _Lookup.apply(parameter, weights, found, pooling, [out])  # type: ignore[no-untyped-call]
        return recorded


class _Lookup(torch.autograd.Function):
    """Backward hands the rows' gradient to the parameter itself, since its shape is not known."""

    @staticmethod
    def forward(
        ctx: Any,
        parameter: TableParameter,
        weights: Tensor | None,
        found: Found,
        pooling: Pooling,
        out: list[Tensor],
    ) -> Tensor:
        ctx.parameter, ctx.found, ctx.pooling = parameter, found, pooling
        ctx.save_for_backward(weights)
        return out[0]

    @staticmethod
    @outside_graphs
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None, None, None]:
        # This raises if the weights were changed in place, or on a second backward.
        _ = ctx.saved_tensors
        table, found, pooling, weights_grad = ctx.parameter.table, ctx.found, ctx.pooling, None
        with table.lock:
            found.check(values_needed=ctx.needs_input_grad[1])
            incoming = grad.contiguous().numpy(force=True).reshape(-1, table.dim)
            if ctx.needs_input_grad[1]:
                weights_grad = torch.from_numpy(pooling.weight_gradient(found.matrix, incoming))
            # `autograd.grad` and `backward(inputs=...)` may come here for the weights alone.
            if ctx.needs_input_grad[0] and torch._C._will_engine_execute_node(
                ctx.next_functions[0][0]
            ):
                found.backward(ctx.parameter, pooling, incoming)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.found, ctx.pooling
        return None, weights_grad, None, None, None
