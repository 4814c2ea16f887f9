"""The two products of sparse attention. Dense arrays are (rows, heads, depth)."""

import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.jit import inline
from manyhot.kernels.gpu.segments import Tile, reduce_rows, sum_columns


def entry_products(
    left: Tensor, right: Tensor, offsets: Tensor, columns: Tensor, scale: float, out: Tensor
) -> None:
    """out[entry, head] = scale * dot(left[row, head], right[column, head])."""
    _, heads, depth = right.shape
    sum_columns(_product, (left, right, columns, heads, depth), offsets, depth, scale, out)


def weighted_sums(
    weights: Tensor,
    dense: Tensor,
    offsets: Tensor,
    columns: Tensor,
    order: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    """out[row, head] = scale * the row's sum of weights[entry, head] * dense[column, head].

    Where `order` is given, an entry's weights are weights[order[entry]].
    """
    arguments = weights, dense, columns, order, *dense.shape[1:]
    reduce_rows(_weighted, arguments, offsets, len(columns), out.flatten(1), scale=scale)


@inline
def _product(
    at: Tile,
    head: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    columns: tl.tensor,
    heads: tl.tensor,
    depth: tl.tensor,
) -> tl.tensor:
    other = tl.load(columns + at.entry, at.live, 0)
    ours = tl.load(left + (at.row * heads + head) * depth + at.column, at.mask, 0)
    return ours * tl.load(right + (other * heads + head) * depth + at.column, at.mask, 0)


@inline
def _weighted(
    at: Tile,
    weights: tl.tensor,
    dense: tl.tensor,
    columns: tl.tensor,
    order: tl.tensor,
    heads: tl.tensor,
    depth: tl.tensor,
) -> tl.tensor:
    source = at.entry if order is None else tl.load(order + at.entry, at.live, 0)
    weight = tl.load(weights + source * heads + at.column // depth, at.mask, 0)
    other = tl.load(columns + at.entry, at.live, 0)
    return weight * tl.load(dense + other * heads * depth + at.column, at.mask, 0)
