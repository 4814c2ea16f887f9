"""Apply a rule to an ordinary parameter, whose gradient is dense or has sparse rows."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from manyhot.fusion.expression import REDUCTIONS, Node
from manyhot.kernels.devices import cpu_threads, has_kernels, is_capturing, uses_triton
from manyhot.nn.dtensor import is_dtensor, local_part, spread_like
from manyhot.nn.steps import GroupRule
from manyhot.table.backend import NUMPY_TYPES
from manyhot.table.cpu.pooling import MAX_LANES
from manyhot.table.state import State

_TORCH_NAMES = {"power": "pow", "equal": "eq"}


def state_shape(parameter: Tensor, state: State) -> tuple[int, ...]:
    return (_count_rows(parameter), 1) if state.per_row else tuple(parameter.shape)


def state_dtype(parameter: Tensor) -> torch.dtype:
    """At least float32, since sums of squares overflow or stall in half precision."""
    return torch.promote_types(parameter.dtype, torch.float32)


def fit_state(parameter: Tensor, held: dict[str, Tensor], states: Mapping[str, State]) -> None:
    """Make `held` have exactly these states."""
    for name, x in held.items():
        # Unlike torch's, the state follows its parameter, as a table's does.
        if x.device != parameter.device:
            held[name] = x.to(parameter.device)
    if held.keys() != states.keys():
        if is_capturing(parameter.device):
            raise RuntimeError("take a step before capturing one, so that its state exists")
        for name in held.keys() - states.keys():
            del held[name]
        for name, state in states.items():
            if name not in held:
                shape = state_shape(parameter, state)
                dtype = state_dtype(parameter)
                whole = torch.full(shape, state.initial, dtype=dtype, device=parameter.device)
                held[name] = spread_like(whole, parameter)


def copy_state(
    parameter: Tensor, saved: Mapping[str, Any], states: Mapping[str, State]
) -> dict[str, Tensor]:
    """A parameter's saved state, ready for use. Raises ValueError if it does not fit."""
    shapes = {name: state_shape(parameter, state) for name, state in states.items()}
    found = {name: tuple(getattr(value, "shape", ())) for name, value in saved.items()}
    if found != shapes:
        raise ValueError(f"a parameter's saved state has the shapes {found}, not {shapes}")
    dtype = state_dtype(parameter)
    copies = {name: value.to(parameter.device, dtype, copy=True) for name, value in saved.items()}
    return {name: spread_like(value, parameter) for name, value in copies.items()}


def update_dense(parameter: Tensor, grad: Tensor, held: dict[str, Tensor], rule: GroupRule) -> None:
    if not parameter.is_floating_point():
        raise TypeError(f"mh.optim trains real parameters, not {parameter.dtype}")
    fit_state(parameter, held, rule.states)
    for name, state in rule.states.items():
        if held[name].shape != state_shape(parameter, state):
            raise ValueError(f"the state {name} no longer has the shape of its parameter")
    if not is_dtensor(parameter):
        _update_local(parameter, grad, held, rule)
        return
    # FSDP2 cuts along the first axis, which for a vector runs through its one row.
    if rule.update.reduces and parameter.dim() < 2:
        raise TypeError("this optimizer needs whole rows, but FSDP2 cuts a vector up; use another")
    parts = {name: local_part(x) for name, x in held.items()}
    _update_local(local_part(parameter), local_part(grad), parts, rule)


def _update_local(
    parameter: Tensor, grad: Tensor, held: Mapping[str, Tensor], rule: GroupRule
) -> None:
    count = _count_rows(parameter)
    width = parameter.numel() // max(count, 1)
    rows = None
    if grad.is_sparse and grad.sparse_dim() == 1 and parameter.dim() > 1:
        grad = grad.coalesce()
        rows, grad = grad.indices()[0].contiguous(), grad.values()
        if len(rows) and not 0 <= int(rows.min()) <= int(rows.max()) < count:
            raise IndexError("a sparse gradient names a row that its parameter lacks")
    elif grad.layout != torch.strided:
        grad = grad.to_dense()
    if grad.numel() == 0:
        return
    grad = grad.reshape(count if rows is None else len(rows), width)

    tensors = {"weight": parameter, **held}
    fits_kernel = parameter.dtype in NUMPY_TYPES and not (rule.update.reduces and width > MAX_LANES)
    if has_kernels(parameter.device) and uses_triton(parameter.device):
        _update_with_triton(tensors, grad, rows, rule)
    elif fits_kernel and all(
        x.is_cpu and x.dtype == parameter.dtype and x.is_contiguous() for x in tensors.values()
    ):
        places = {name: (x.numpy(force=True).reshape(count, -1), 0) for name, x in tensors.items()}
        numbers = None if rows is None else rows.numpy()
        grads = grad.to(parameter.dtype).contiguous().numpy(force=True)
        rule.update.run(numbers, grads, places, rule.settings, cpu_threads(), specialise=False)
        torch.autograd.graph.increment_version(parameter)
    else:
        _update_with_torch(tensors, grad, rows, rule)


def _update_with_triton(
    tensors: Mapping[str, Tensor], grad: Tensor, rows: Tensor | None, rule: GroupRule
) -> None:
    from manyhot.table.gpu.update import update_matrices

    count = _count_rows(tensors["weight"])
    matrices = {name: x.detach().contiguous().view(count, -1) for name, x in tensors.items()}
    update_matrices(rule.update, matrices, rows, grad, rule.settings)
    for name, x in tensors.items():
        if not x.is_contiguous():
            x.copy_(matrices[name].view(x.shape))
    torch.autograd.graph.increment_version(tensors["weight"])


def _update_with_torch(
    tensors: Mapping[str, Tensor], grad: Tensor, rows: Tensor | None, rule: GroupRule
) -> None:
    """The rule step by step, for the devices, types and layouts that have no kernel."""
    dtype = state_dtype(tensors["weight"])
    chosen: Any = ... if rows is None else rows
    arguments = {name: x[chosen].reshape(len(grad), -1).to(dtype) for name, x in tensors.items()}
    arguments["grad"] = grad.to(dtype)

    @functools.cache
    def value_of(node: Node) -> Tensor:
        if node.value in arguments:
            return arguments[str(node.value)]
        if not node.operands:
            number = rule.settings[node.value] if isinstance(node.value, str) else node.value
            return grad.new_full((1, 1), float(number or 0), dtype=dtype)
        operands = [value_of(operand) for operand in node.operands]
        if node.operation == "where":
            operands[0] = operands[0] != 0
        function = getattr(torch, _TORCH_NAMES.get(node.operation, node.operation))
        options = {"dim": -1, "keepdim": True} if node.operation in REDUCTIONS else {}
        result: Tensor = function(*operands, **options)
        return result.to(dtype)

    # A result may be an argument itself, which another write is about to replace.
    writes = rule.update.program.writes
    results = {name: value_of(node).clone() for name, node in writes.items() if name in tensors}
    # The cache refers to itself, so its temporaries would otherwise wait for the collector.
    value_of.cache_clear()
    for name, result in results.items():
        target = tensors[name]
        shape = target.shape if rows is None else (len(rows), *target.shape[1:])
        target[chosen] = result.expand_as(arguments[name]).reshape(shape).to(target.dtype)


def _count_rows(parameter: Tensor) -> int:
    """A matrix or higher has a row for each place on its first axis. A vector is one row."""
    return len(parameter) if parameter.dim() > 1 else 1
