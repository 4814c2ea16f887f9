"""Attention between the pairs that a sparse pattern lists."""

import math
from typing import Any

from torch import Tensor

from manyhot.ops.arguments import (
    as_int64,
    autocast_together,
    check_floats,
    check_one_device,
    real_number,
    widened,
)
from manyhot.ops.backend import allocate, launchers_for
from manyhot.ops.registry import operator
from manyhot.ragged import Ragged, csr
from manyhot.ragged.checks import INDEX_TYPES, check_offsets, check_range, check_tensor


def csr_attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Tensor | Ragged, *, scale: float | None = None
) -> Tensor:
    """For each row i and head, the sum of softmax(scale * q[i] . k[j]) * v[j] over its columns j.

    `q` is (rows, heads, d), `k` (columns, heads, d) and `v` (columns, heads, any width). `pattern`
    is a torch CSR tensor, whose values are ignored, or a Ragged of column numbers. `scale` defaults
    to 1/sqrt(d). A row without columns gives zeros.

    >>> import torch
    >>> q, k, v = torch.ones(2, 1, 4), torch.ones(3, 1, 4), torch.arange(3.0).reshape(3, 1, 1)
    >>> csr_attention(q, k, v, Ragged.from_lists([[1, 2], []])).flatten()
    tensor([1.5000, 0.0000])
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, axes=3)
    q, k, v = autocast_together(q, k, v)
    check_floats(q=q, k=k, v=v)
    if q.shape[1:] != k.shape[1:] or k.shape[:2] != v.shape[:2]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must be (rows, h, d), (n, h, d) and (n, h, e), not {shapes}")
    if isinstance(pattern, Ragged):
        columns, offsets, fits = pattern.values, pattern.offsets, pattern.shape == (q.shape[0],)
    elif csr.is_torch_csr(pattern):
        columns, offsets = pattern.col_indices(), pattern.crow_indices()
        fits = pattern.shape[:2] == (len(q), len(k)) and offsets.shape == (len(q) + 1,)
    else:
        raise TypeError("pattern must be a torch CSR tensor or a Ragged of column numbers")
    if not fits:
        raise ValueError(
            f"a pattern of {tuple(pattern.shape)} does not join {len(q)} q to {len(k)} k"
        )
    check_tensor("the pattern's columns", columns, INDEX_TYPES, 1)
    check_one_device(q, k, v, columns)
    scale = None if scale is None else real_number("scale", scale)
    out: Tensor = _forward(*map(widened, (q, k, v)), as_int64(offsets), as_int64(columns), scale)[0]
    return out.to(q.dtype)


def _checked_scale(k: Tensor, offsets: Tensor, columns: Tensor, scale: float | None) -> float:
    """Check the operator's values, and return the scale to use."""
    check_offsets("the pattern's row pointers", offsets, len(columns))
    check_range("the pattern", columns, len(k))
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    return max(k.shape[2], 1) ** -0.5 if scale is None else scale


@operator("csr_attention")
def _forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, columns: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the weights too, one number per entry and head."""
    scale = _checked_scale(k, offsets, columns, scale)
    weights, out = allocate(q, (len(columns), q.shape[1])), allocate(q, (len(q), *v.shape[1:]))
    kernels = launchers_for(q)
    kernels.entry_products(q, k, offsets, columns, scale, weights)
    kernels.csr_softmax(weights, offsets, weights)
    kernels.weighted_sums(weights, v, offsets, columns, None, 1.0, out)
    return out, weights


@operator("csr_attention_backward")
def _backward(
    grad: Tensor,
    weights: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    columns: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    scale, grad = _checked_scale(k, offsets, columns, scale), grad.contiguous()
    grad_scores, grad_q, grad_k, grad_v = (allocate(x, x.shape) for x in (weights, q, k, v))
    kernels = launchers_for(q)
    kernels.entry_products(grad, v, offsets, columns, 1.0, grad_scores)
    kernels.csr_softmax_backward(grad_scores, weights, offsets, grad_scores)
    kernels.weighted_sums(grad_scores, k, offsets, columns, None, scale, grad_q)

    # Column by column no two threads add to one place, and the sums repeat bit for bit.
    starts, order, rows = (
        allocate(columns, (n,)) for n in (len(k) + 1, len(columns), len(columns))
    )
    kernels.transpose_pattern(offsets, columns, starts, order, rows)
    kernels.weighted_sums(grad_scores, q, starts, rows, order, scale, grad_k)
    kernels.weighted_sums(weights, grad, starts, rows, order, 1.0, grad_v)
    return grad_q, grad_k, grad_v


@_forward.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, _: Tensor, columns: Tensor, __: Any
) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[0], *v.shape[1:]), q.new_empty(columns.shape[0], q.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grads = (None,) * 3 if grad is None else _backward(grad, *ctx.saved_tensors, ctx.scale)
    return *grads, None, None, None


_backward.register_fake(lambda _, __, q, k, v, *___: tuple(x.new_empty(x.shape) for x in (q, k, v)))
_forward.register_autograd(_gradients, _save)
