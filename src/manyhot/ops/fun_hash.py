"""A linear layer whose matrix is read out of a short weight vector by hashing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from manyhot.ops.arguments import (
    as_int64,
    autocast_together,
    check_floats,
    check_one_device,
    signed_bits,
    whole_number,
    widened,
)
from manyhot.ops.backend import allocate, launchers_for
from manyhot.ops.registry import operator
from manyhot.ragged.checks import INDEX_TYPES, check_offsets, check_range, check_tensor

KEY_TYPES = (*INDEX_TYPES, torch.uint64)
# For dense input this many numbers of the matrix exist at a time.
_TILE = 2**18


def fun_hash(
    values: Tensor,
    keys: Tensor,
    segments: Tensor,
    weight: Tensor,
    alpha: Tensor | None = None,
    *,
    num_outputs: int,
    num_segments: int | None = None,
    seed: int = 0,
    block: int = 1,
) -> Tensor:
    """out[s, o] = the sum of values[j] * V[keys[j], o] over the entries j with segments[j] == s.

    V[key, o] is the sum over k of alpha[k] * sign(key, o, k) * weight[slot(key, o, k)], and is
    never stored. Without `alpha` there is one k. Segments may be unsorted, and `num_segments`
    defaults to the largest plus one. `block` neighbouring outputs read neighbouring weights.

    >>> keys, segments = torch.tensor([7, -(2**63), 7]), torch.tensor([2, 0, 2])
    >>> fun_hash(torch.ones(3), keys, segments, torch.ones(100), num_outputs=2).abs()
    tensor([[1., 1.],
            [0., 0.],
            [2., 2.]])
    """
    check_entries(values, keys)
    check_tensor("segments", segments, INDEX_TYPES, 1)
    if segments.shape != keys.shape:
        raise ValueError(f"there are {len(segments)} segments for {len(keys)} keys")
    check_one_device(keys, segments)
    if num_segments is not None:
        num_segments = whole_number("num_segments", num_segments, 0)
    offsets, order = _group_segments(as_int64(segments), num_segments)
    entries = values.index_select(0, order), as_int64(keys).index_select(0, order), offsets
    return hashed_product(*entries, weight, alpha, num_outputs, seed, block)


def check_entries(values: Tensor, keys: Tensor) -> None:
    check_tensor("values", values, axes=1)
    check_tensor("keys", keys, KEY_TYPES, 1)
    if values.shape != keys.shape:
        raise ValueError(f"there are {len(values)} values for {len(keys)} keys")
    check_one_device(values, keys)


def check_sizes(num_outputs: int, num_weights: int, block: int) -> tuple[int, int]:
    """Return `num_outputs` and `block` as Python integers."""
    num_outputs = whole_number("num_outputs", num_outputs, 1)
    block = whole_number("block", block, 1)
    if not block <= num_weights < 2**32:
        raise ValueError(f"there must be between {block} and 2**32 - 1 weights, not {num_weights}")
    return num_outputs, block


def hashed_product(
    values: Tensor,
    keys: Tensor | None,
    offsets: Tensor | None,
    weight: Tensor,
    alpha: Tensor | None,
    num_outputs: int,
    seed: int,
    block: int,
) -> Tensor:
    """`fun_hash` on rows given by `offsets`; or without keys, on a matrix keyed by its columns."""
    check_tensor("weight", weight, axes=1)
    values, weight, alpha = autocast_together(values, weight, alpha)
    check_floats(weight=weight, values=values, alpha=alpha)
    check_one_device(values, weight, alpha)
    if alpha is None:
        alpha = weight.new_ones(1)
    elif alpha.dim() != 1 or alpha.shape[0] == 0:
        raise ValueError(f"alpha must hold one number per hash, not {tuple(alpha.shape)}")
    num_outputs, block = check_sizes(num_outputs, weight.shape[0], block)
    if keys is not None and offsets is not None:
        keys, offsets = as_int64(keys), as_int64(offsets)
    tensors = widened(values), keys, offsets, widened(weight), widened(alpha)
    out: Tensor = _forward(*tensors, num_outputs, signed_bits("seed", seed), block)
    return out.to(weight.dtype)


@operator("group_segments")
def _group_segments(segments: Tensor, num_segments: int | None) -> tuple[Tensor, Tensor]:
    """The segments' offsets, and the order that sorts the entries by segment."""
    needed = check_range("segments", segments, num_segments)
    offsets = segments.new_empty((needed if num_segments is None else num_segments) + 1)
    order, one_row = torch.empty_like(segments), segments.new_tensor([0, len(segments)])
    launchers_for(one_row).transpose_pattern(
        one_row, segments, offsets, order, torch.empty_like(segments)
    )
    return offsets, order


@_group_segments.register_fake
def _(segments: Tensor, num_segments: int | None) -> tuple[Tensor, Tensor]:
    context = torch.library.get_ctx()
    size = context.new_dynamic_size(min=1) if num_segments is None else num_segments + 1
    return segments.new_empty(size), segments.new_empty(segments.shape)


def _tiles(x: Tensor, num_outputs: int) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Runs of the columns of `x`, with the entries whose product is those rows of the matrix."""
    step = max(_TILE // num_outputs, 1)
    for start in range(0, x.shape[1], step):
        keys = torch.arange(start, min(start + step, x.shape[1]), device=x.device)
        offsets = torch.arange(len(keys) + 1, device=x.device)
        yield slice(start, start + step), x.new_ones(len(keys)), keys, offsets


def _product(
    values: Tensor, keys: Tensor, offsets: Tensor, num_outputs: int, *matrix: Any
) -> Tensor:
    """Sparse rows times the `matrix`, which is given as weight, alpha, seed and block."""
    out = allocate(values, (len(offsets) - 1, num_outputs))
    launchers_for(values).fun_hash(values, keys, offsets, *matrix, out)
    return out


@operator("fun_hash")
def _forward(
    values: Tensor,
    keys: Tensor | None,
    offsets: Tensor | None,
    weight: Tensor,
    alpha: Tensor,
    num_outputs: int,
    seed: int,
    block: int,
) -> Tensor:
    if keys is not None and offsets is not None:
        check_offsets("offsets", offsets, len(keys))
        return _product(values, keys, offsets, num_outputs, weight, alpha, seed, block)
    out = values.new_zeros(len(values), num_outputs)
    for columns, ones, keys, offsets in _tiles(values, num_outputs):
        tile = _product(ones, keys, offsets, num_outputs, weight, alpha, seed, block)
        out.addmm_(values[:, columns], tile)
    return out


@operator("fun_hash_backward")
def _backward(
    grad: Tensor,
    values: Tensor,
    keys: Tensor | None,
    offsets: Tensor | None,
    weight: Tensor,
    alpha: Tensor,
    seed: int,
    block: int,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of values, weight and alpha; empty where `needs` is false."""
    grad_values, grad_weight, grad_alpha = (
        allocate(x, x.shape if need else (0,)).zero_()
        for x, need in zip((values, weight, alpha), needs, strict=True)
    )

    def add_gradients(grad: Tensor, values: Tensor, keys: Tensor, offsets: Tensor) -> None:
        if needs[1]:
            arguments = grad, values, keys, offsets, alpha, seed, block, grad_weight
            launchers_for(grad).fun_hash_weight_gradient(*arguments)
        if needs[2] or (needs[0] and grad_values.dim() == 1):
            products = allocate(grad, (len(keys), len(alpha)))
            launchers_for(grad).fun_hash_products(
                grad, keys, offsets, weight, seed, block, products
            )
            if needs[0] and grad_values.dim() == 1:
                torch.sum(products * alpha, 1, out=grad_values)
            if needs[2]:
                grad_alpha.add_((products * values[:, None]).sum(0))

    if keys is not None and offsets is not None:
        check_offsets("offsets", offsets, len(keys))
        add_gradients(grad.contiguous(), values, keys, offsets)
        return grad_values, grad_weight, grad_alpha
    num_outputs = grad.shape[1]
    for columns, ones, keys, offsets in _tiles(values, num_outputs):
        # In place, where autocast does not reach.
        grad_tile = grad.new_zeros(len(keys), num_outputs).addmm_(values[:, columns].T, grad)
        add_gradients(grad_tile, ones, keys, offsets)
        if needs[0]:
            tile = _product(ones, keys, offsets, num_outputs, weight, alpha, seed, block)
            grad_values[:, columns].addmm_(grad, tile.T)
    return grad_values, grad_weight, grad_alpha


@_forward.register_fake
def _(values: Tensor, _: Any, offsets: Tensor | None, *rest: Any) -> Tensor:
    _, _, num_outputs, _, _ = rest
    return values.new_empty(
        values.shape[0] if offsets is None else offsets.shape[0] - 1, num_outputs
    )


@_backward.register_fake
def _(_: Tensor, values: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, _, weight, alpha, _, _, needs = rest
    pairs = zip((values, weight, alpha), needs, strict=True)
    return tuple(x.new_empty(x.shape if need else 0) for x, need in pairs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.seed, ctx.block = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = [ctx.needs_input_grad[at] for at in (0, 3, 4)]
    grads = _backward(grad, *ctx.saved_tensors, ctx.seed, ctx.block, needs)
    values, weight, alpha = (x if need else None for x, need in zip(grads, needs, strict=True))
    return values, None, None, weight, alpha, None, None, None


_forward.register_autograd(_gradients, _save)
