"""Reduce each row of a Ragged to one entry."""

from typing import Any

from torch import Tensor

from manyhot.bags import check_mode
from manyhot.ops.arguments import (
    as_int64,
    as_matrix,
    autocast_together,
    check_floats,
    check_one_device,
    real_number,
    restored,
    widened,
)
from manyhot.ops.backend import allocate, launchers_for
from manyhot.ops.registry import operator
from manyhot.ragged import Ragged
from manyhot.ragged.checks import check_offsets


def pool(
    ragged: Ragged, mode: str, *, weights: Tensor | Ragged | None = None, pad_value: float = 0
) -> Tensor:
    """Each row's sum, mean, sqrtn, max, first or last, in the shape `(*ragged.shape, *trailing)`.

    `weights` has one number per entry, for the first three modes: `mean` then divides by their
    sum, and `sqrtn` by the root of their squares' sum. An empty row gives `pad_value`. Of entries
    that tie for `max`, the first gets the gradient.

    >>> pool(Ragged.from_lists([[1.0, 3.0], [], [5.0]]), "mean", pad_value=-1)
    tensor([ 2., -1.,  5.])
    """
    if not isinstance(ragged, Ragged):
        raise TypeError(f"pool takes a Ragged, not a {type(ragged).__name__}")
    check_mode(mode, weighted=weights is not None)
    values = ragged.values
    if isinstance(weights, Ragged):
        ragged.check_same_rows(weights)
        weights = weights.values
    values, weights = autocast_together(values, weights)
    check_floats(values=values, weights=weights)
    check_one_device(values, weights)
    if weights is not None:
        if weights.shape != values.shape[:1]:
            raise ValueError(
                f"weights must have shape ({len(values)},), not {tuple(weights.shape)}"
            )
        weights = widened(weights)
    pad_value, offsets = real_number("pad_value", pad_value), as_int64(ragged.offsets)
    out: Tensor = _forward(as_matrix(widened(values)), weights, offsets, mode, pad_value)
    return restored(out, (*ragged.shape, *values.shape[1:]), values.dtype)


@operator("pool")
def _forward(
    values: Tensor, weights: Tensor | None, offsets: Tensor, mode: str, pad_value: float
) -> Tensor:
    check_offsets("offsets", offsets, len(values))
    out = allocate(values, (len(offsets) - 1, values.shape[1]))
    launchers_for(values).pool(values, weights, offsets, mode, pad_value, out)
    return out


@operator("pool_backward")
def _backward(
    grad: Tensor, values: Tensor, weights: Tensor | None, offsets: Tensor, mode: str
) -> tuple[Tensor, Tensor]:
    check_offsets("offsets", offsets, len(values))
    grads = allocate(values, values.shape), values.new_zeros(0 if weights is None else len(values))
    launchers_for(grad).pool_backward(grad.contiguous(), values, weights, offsets, mode, *grads)
    return grads


@_forward.register_fake
def _(values: Tensor, _: Any, offsets: Tensor, *__: Any) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, values.shape[1])


@_backward.register_fake
def _(_: Tensor, values: Tensor, weights: Tensor | None, *__: Any) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape), values.new_empty(0 if weights is None else weights.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.mode, _ = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_values, grad_weights = _backward(grad, *ctx.saved_tensors, ctx.mode)
    return grad_values, grad_weights if ctx.needs_input_grad[1] else None, None, None, None


_forward.register_autograd(_gradients, _save)
