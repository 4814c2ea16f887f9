"""The textbook FTRL-proximal update of chosen rows."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.ops.arguments import (
    as_int64,
    as_matrix,
    check_floats,
    check_one_device,
    pack_numbers,
    real_number,
    widened,
)
from manyhot.ops.backend import allocate, launchers_for
from manyhot.ops.registry import operator
from manyhot.ops.rule_call import IndexedTensor, call_rule, check_no_gradient
from manyhot.ragged.checks import INDEX_TYPES, check_range, check_tensor

_SETTINGS = ("lr", "l1", "l2", "lr_power", "l2_shrinkage", "beta")


def sparse_apply_ftrl(
    var: Tensor,
    accum: Tensor,
    linear: Tensor,
    grad: Tensor,
    indices: Tensor,
    *,
    lr: float,
    l1: float = 0,
    l2: float = 0,
    lr_power: float = -0.5,
    l2_shrinkage: float = 0,
    beta: float = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Update the rows `indices` of `var`, `accum` and `linear` in place, and return the three.

    With w = var, n = accum, z = linear, g = grad and q = -lr_power (McMahan and others, 2013):

        n' = n + g**2
        z' = z + g + 2 * l2_shrinkage * w - (n'**q - n**q) * w / lr
        w' = 0 if abs(z') <= l1, else (sign(z') * l1 - z') / ((n'**q + beta) / lr + 2 * l2)

    `grad` has one row per index, and those of a repeated index are summed. With `var` of a half
    type, `accum` and `linear` may both be float32.

    >>> var, accum, linear = torch.ones(3, 2)
    >>> sparse_apply_ftrl(var, accum, linear, torch.ones(1), torch.tensor([0]), lr=0.001)[0]
    tensor([0.2915, 1.0000])
    """
    tensors = {"var": var, "accum": accum, "linear": linear, "grad": grad}
    for name, x in tensors.items():
        check_tensor(name, x)
        check_no_gradient(name, x)
    if var.dtype in (torch.float16, torch.bfloat16) and accum.dtype == torch.float32:
        check_floats(var=var, grad=grad)
        check_floats(accum=accum, linear=linear)
    else:
        check_floats(**tensors)
    check_tensor("indices", indices, INDEX_TYPES, 1)
    check_one_device(var, accum, linear, grad, indices)
    if var.dim() == 0 or accum.shape != var.shape or linear.shape != var.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (var, accum, linear))
        raise ValueError(f"var, accum and linear need one shape with an axis of rows, not {shapes}")
    if grad.shape != (indices.shape[0], *var.shape[1:]):
        shape = (len(indices), *var.shape[1:])
        raise ValueError(
            f"grad must have shape {shape}, one row per index, not {tuple(grad.shape)}"
        )
    settings = list(map(real_number, _SETTINGS, (lr, l1, l2, lr_power, l2_shrinkage, beta)))
    _apply(var, accum, linear, grad, indices, pack_numbers(settings))
    return var, accum, linear


def _textbook_ftrl(
    var: Any,
    accum: Any,
    linear: Any,
    grad: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    beta: Any,
    power: Any,
    shrinkage: Any,
) -> None:
    """`power` is None for a square root. `rules.ftrl` explains why the optimizer differs."""
    before = np.sqrt(accum) if power is None else accum**power
    accum[:] = accum + grad * grad
    after = np.sqrt(accum) if power is None else accum**power
    if shrinkage is not None:
        grad = grad + 2 * shrinkage * var
    linear[:] = linear + (grad - (after - before) * var / lr)
    shrunk = np.clip(linear, -l1, l1) - linear
    var[:] = np.where(shrunk == 0, 0, shrunk / ((after + beta) / lr + 2 * l2))


@operator("sparse_apply_ftrl", mutates=("var", "accum", "linear"))
def _apply(
    var: Tensor, accum: Tensor, linear: Tensor, grad: Tensor, indices: Tensor, settings: Tensor
) -> None:
    numbers = _checked(dict(zip(_SETTINGS, settings.tolist(), strict=True)))
    if var.numel() and len({x.data_ptr() for x in (var, accum, linear)}) < 3:
        raise ValueError("var, accum and linear must not share memory")
    indices = as_int64(indices)
    check_range("indices", indices, len(var))
    if launchers_for(indices).has_repeats(indices, len(var)):
        indices, grad = _merge_repeats(indices, widened(grad))
    state = {"var": var, "accum": accum, "linear": linear}
    arrays = {
        **{name: IndexedTensor(x, indices) for name, x in state.items()},
        "grad": IndexedTensor(grad),
    }
    absent = tuple(name for name in ("power", "shrinkage") if name not in numbers)
    call_rule(_textbook_ftrl, arrays, numbers, absent)


def _checked(settings: dict[str, float]) -> dict[str, float]:
    """The rule's numbers, without those that have a faster form."""
    for name, value in settings.items():
        allowed = value > 0 if name == "lr" else value <= 0 if name == "lr_power" else value >= 0
        if not allowed or not math.isfinite(value):
            bound = {"lr": "above 0", "lr_power": "at most 0"}.get(name, "at least 0")
            raise ValueError(f"{name} must be finite and {bound}, not {value}")
    if (power := -settings.pop("lr_power")) != 0.5:
        settings["power"] = power
    if shrinkage := settings.pop("l2_shrinkage"):
        settings["shrinkage"] = shrinkage
    return settings


def _merge_repeats(indices: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    distinct, merged = torch.empty_like(indices), allocate(grad, grad.shape)
    count = launchers_for(indices).merge_repeats(
        indices, as_matrix(grad), distinct, as_matrix(merged)
    )
    return distinct[:count], merged[:count]
