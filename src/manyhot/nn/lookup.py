"""One lookup of a table, and its place in autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from manyhot.kernels.cpu.index import ADMIT, COUNT, READ, REFRESH
from manyhot.nn.parameter import TableParameter
from manyhot.nn.supervision import note_unheld
from manyhot.table.backend import BaggedIds, Lookup
from manyhot.torch_internals import (
    backward_reaches,
    backward_retains_graph,
    is_in_backward,
    outside_graphs,
    requires_grad,
    will_be_recomputed,
)

# The step at which a lookup that marks nothing has seen its IDs.
_NEVER = -1


def look_up(
    parameter: TableParameter,
    bagged: BaggedIds,
    mode: str | None,
    weights: Tensor | None,
    *,
    training: bool,
    count: bool,
    frozen: bool = False,
) -> Tensor:
    """Pool the bags, or with no `mode` give a row for each ID. If `frozen`, no row is trained."""
    table = parameter.table
    table.check_usable()
    store = table.store
    trainable = requires_grad(parameter) and not frozen
    records = torch.is_grad_enabled()
    action = READ
    if training and trainable and not is_in_backward() and (records or will_be_recomputed()):
        # The IDs of a later pass do occur, so they must not look idle. Sampled negatives do not.
        action = (COUNT if store.counting else REFRESH) if count else ADMIT
    with store.lock:
        if weights is not None:
            weights = weights.to(store.real).contiguous()
        lookup = store.look_up(bagged, action, for_backward=trainable and records)
        factors = None if weights is None else weights.detach()
        out = lookup.pool(mode, factors, (*bagged.shape, store.dim))
        if records and (trainable or weights is not None):
            probe = _new_probe(parameter) if trainable and not parameter.optimizers else None
            terms = lookup, training, trainable, [out]
            out = _LookupNode.apply(parameter, weights, probe, *terms)  # type: ignore[no-untyped-call]
        return out


def _new_probe(parameter: TableParameter) -> Tensor:
    """A tensor whose gradient reports that of a table which no optimizer holds.

    A GPU's backward runs on another thread, but this CPU tensor's hook on the caller's.
    """
    probe = torch.zeros((), device="cpu", requires_grad=True)
    probe.register_hook(lambda _: note_unheld(parameter))  # type: ignore[no-untyped-call]
    return probe


class _LookupNode(torch.autograd.Function):
    """A finished lookup in the graph. Its result comes in a list, or autograd would make a view.

    Backward hands the rows' gradient to the parameter itself, since its shape is not known.
    """

    @staticmethod
    def forward(
        ctx: Any,
        parameter: TableParameter,
        weights: Tensor | None,
        probe: Tensor | None,
        lookup: Lookup,
        training: bool,
        trainable: bool,
        out: list[Tensor],
    ) -> Tensor:
        store = parameter.table.store
        ctx.parameter = parameter
        ctx.lookup = lookup
        ctx.training = training
        ctx.trainable = trainable
        ctx.seen_at = store.core.step if training else _NEVER
        ctx.removals = store.core.removals
        ctx.writes = store.writes
        ctx.save_for_backward(weights)
        return out[0]

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, grad: Tensor) -> Any:
        # This guard against a second derivative is slow, and needed only with `create_graph`.
        if torch.is_grad_enabled():
            return once_differentiable(_LookupNode.backward)(ctx, grad)
        # This raises if the weights were changed in place, or on a second backward.
        _ = ctx.saved_tensors
        for_rows, for_weights, for_probe = ctx.needs_input_grad[:3]
        store = ctx.parameter.table.store
        with store.lock:
            if store.core.removals != ctx.removals:
                raise RuntimeError(
                    "rows were removed from the table between a lookup and its backward; "
                    "remove, evict, load and step only after backward"
                )
            if for_weights and store.writes != ctx.writes:
                raise RuntimeError(
                    "the table's rows changed between a lookup and its backward, but the "
                    "gradient of per_sample_weights needs them; step only after backward"
                )
            incoming = grad.contiguous()
            weights_grad = ctx.lookup.weight_gradient(incoming) if for_weights else None
            # `autograd.grad` and `backward(inputs=...)` may come here for the weights alone.
            if for_rows and ctx.trainable and backward_reaches(ctx.next_functions[0][0]):
                gradient = ctx.lookup.row_gradient(incoming)
                lacks_rows = not ctx.training and ctx.lookup.lacks_rows()
                ctx.parameter.accumulate(gradient, ctx.seen_at, lacks_rows)
        if not backward_retains_graph():
            del ctx.lookup
        probe_grad = torch.zeros((), device="cpu") if for_probe else None
        return None, weights_grad, probe_grad, None, None, None, None
