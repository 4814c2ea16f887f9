"""Checks and conversions that the operators share. All of them can be traced."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from manyhot.ragged.checks import FLOAT_TYPES, check_tensor
from manyhot.torch_internals import has_tangent

_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def check_floats(**tensors: Any) -> None:
    """All that are not None must be float tensors of one dtype."""
    given = [(name, x) for name, x in tensors.items() if x is not None]
    for name, x in given:
        check_tensor(name, x, FLOAT_TYPES)
        check_no_tangent(name, x)
        if x.dtype != given[0][1].dtype:
            raise TypeError(f"{name} is {x.dtype}, but {given[0][0]} is {given[0][1].dtype}")


def autocast_together(*tensors: Any) -> tuple[Any, ...]:
    """Under autocast, float tensors of several types all become float32, as in `torch.cat`.

    Autocast leaves float64 alone. Whatever is no float tensor is left for the checks to name.
    """
    floats = [x for x in tensors if isinstance(x, Tensor) and x.dtype in _AUTOCAST_TYPES]
    if all(x.dtype == floats[0].dtype for x in floats):
        return tensors
    device_type = floats[0].device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    return tuple(x.float() if any(x is y for y in floats) else x for x in tensors)


def check_no_tangent(name: str, x: Tensor) -> None:
    """Refuse forward-mode autograd, whose tangent a registered operator would silently drop."""
    if has_tangent(x):
        raise ValueError(f"{name} has a tangent, but manyhot has no forward-mode derivatives")


def check_one_device(*tensors: Tensor | None) -> None:
    first = None
    for x in tensors:
        if x is None:
            continue
        if first is None:
            first = x.device
        elif x.device != first:
            raise ValueError(f"tensors must be on one device, not on {first} and {x.device}")


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if number < least or (most is not None and number > most):
        limits = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, not {number}")
    return number  # type: ignore[no-any-return]


def signed_bits(name: str, value: Any) -> int:
    """An int64 or uint64 as the int64 with the same bits."""
    number = whole_number(name, value, -(2**63), 2**64 - 1)
    return number if number < 2**63 else number - 2**64


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, torch.SymFloat, torch.SymInt, Real))


def real_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not is_number(value):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value if isinstance(value, float) else float(value)


def pack_numbers(numbers: list[Any]) -> Tensor:
    """The numbers as a tensor, in which they may change without a new compilation."""
    if torch.compiler.is_compiling() and numbers:
        one = torch.ones((), dtype=torch.float64, device="cpu")
        return torch.stack([one * number for number in numbers])
    return torch.tensor([float(number) for number in numbers], dtype=torch.float64, device="cpu")


def widened(x: Tensor) -> Tensor:
    """Contiguous, and in the type that kernels compute in."""
    return (x if x.dtype == torch.float64 else x.float()).contiguous()


def restored(result: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A kernel's result in the caller's shape and type. A needless step would cost in backward."""
    if result.dim() != len(shape) or result.shape != shape:
        result = result.reshape(shape)
    return result if result.dtype == dtype else result.to(dtype)


def as_int64(x: Tensor) -> Tensor:
    if x.dtype != torch.int64:
        x = x.view(torch.int64) if x.dtype == torch.uint64 else x.long()
    return x.contiguous()


def as_matrix(x: Tensor) -> Tensor:
    """Join the trailing axes into one."""
    if x.dim() == 2:
        return x
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))
