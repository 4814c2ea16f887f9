"""One lookup of a table, and its place in autograd."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable

from manyhot.kernels.cpu.index import COUNT, NO_ROW, READ, REFRESH
from manyhot.nn.inputs import Request
from manyhot.nn.parameter import TableParameter
from manyhot.nn.replay import is_replay
from manyhot.table.batch import find_distinct
from manyhot.table.gradient import RowGradient
from manyhot.table.pooling import Pooling

# Unlike `torch.compiler.disable`, this does not import the compiler along with the module.
outside_graphs = _disable_dynamo


def look_up(
    parameter: TableParameter,
    request: Request,
    mode: str | None,
    weights: Tensor | None,
    training: bool,
) -> Tensor:
    """Pool the request's bags, or with no `mode` give a row for each ID."""
    table, threads = parameter.table, torch.get_num_threads()
    trainable, replay = parameter.requires_grad, is_replay()
    action = READ
    if training and trainable and not replay and not torch.is_inference_mode_enabled():
        # IDs that are being trained must not look idle, even while nothing is counted.
        action = COUNT if table.counting else REFRESH
    batch = find_distinct(request.ids, request.bags, threads)
    with table.lock:
        core = table.core
        keys = batch.fields, batch.ids, batch.repeats
        rows = core.look_up(*keys, action=action, padding_id=table.padding_id, threads=threads)
        if replay:
            if (hidden := table.log.first_hidden_row(batch)) is not None:
                rows[rows >= hidden] = NO_ROW
        elif action == COUNT and core.entry is not None:
            table.log.add(batch, core.next_row)

        factors = None
        if weights is not None:
            weights = weights.to(table.dtype).contiguous()
            factors = weights.numpy(force=True)
        pooling = Pooling(batch, rows, mode, factors, table.dim, core.rows.dtype, threads)
        out = torch.from_numpy(pooling.pool(core.rows).reshape(*request.shape, table.dim))
        if not torch.is_grad_enabled() or not (trainable or weights is not None):
            return out
        recorded: Tensor = _Lookup.apply(parameter, weights, pooling, [out])  # type: ignore[no-untyped-call]
        return recorded


class _Lookup(torch.autograd.Function):
    """Backward hands the rows' gradient to the parameter itself, since its shape is not known."""

    @staticmethod
    def forward(
        ctx: Any,
        parameter: TableParameter,
        weights: Tensor | None,
        pooling: Pooling,
        out: list[Tensor],
    ) -> Tensor:
        table = parameter.table
        ctx.parameter, ctx.pooling = parameter, pooling
        ctx.removals, ctx.writes = table.core.removals, table.writes
        ctx.save_for_backward(weights)
        return out[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None, None]:
        # This raises if the weights were changed in place, or on a second backward.
        _ = ctx.saved_tensors
        parameter, pooling, weights_grad = ctx.parameter, ctx.pooling, None
        table, batch = parameter.table, pooling.batch
        with table.lock:
            if table.core.removals != ctx.removals:
                raise RuntimeError(
                    "rows were removed from the table between a lookup and its backward; "
                    "remove, evict, load and step only after backward"
                )
            incoming = grad.contiguous().numpy(force=True).reshape(-1, table.dim)
            if ctx.needs_input_grad[1]:
                if table.writes != ctx.writes:
                    raise RuntimeError(
                        "the table's rows changed between a lookup and its backward, but the "
                        "gradient of per_sample_weights needs them; step only after backward"
                    )
                weights_grad = torch.from_numpy(pooling.weight_gradient(table.core.rows, incoming))
            # `autograd.grad` and `backward(inputs=...)` may come here for the weights alone.
            if ctx.needs_input_grad[0] and torch._C._will_engine_execute_node(
                ctx.next_functions[0][0]
            ):
                chosen, values = pooling.merge(incoming)
                keys = batch.fields[chosen], batch.ids[chosen], pooling.rows[chosen]
                parameter.accumulate(RowGradient(*keys, values, ctx.removals))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.pooling
        return None, weights_grad, None, None
