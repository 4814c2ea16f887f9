"""Softmax over each row's entries. `values` is (entries, heads), and `out` may be an input."""

import math

import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.elementary import divide
from manyhot.kernels.gpu.jit import inline
from manyhot.kernels.gpu.segments import Tile, map_entries, reduce_rows


def csr_softmax(values: Tensor, offsets: Tensor, out: Tensor) -> None:
    entries, heads = values.shape
    largest, totals = (values.new_empty(len(offsets) - 1, heads) for _ in range(2))
    reduce_rows(_comparable, (values, heads), offsets, entries, largest, lowest=-math.inf)
    reduce_rows(_exponential, (values, heads, largest), offsets, entries, totals)
    map_entries(_normalised, (values, heads, largest, totals), offsets, out)


def csr_softmax_backward(grad: Tensor, result: Tensor, offsets: Tensor, out: Tensor) -> None:
    entries, heads = grad.shape
    means = grad.new_empty(len(offsets) - 1, heads)
    reduce_rows(_product, (grad, result, heads), offsets, entries, means)
    map_entries(_centred, (grad, result, heads, means), offsets, out)


@inline
def _comparable(at: Tile, values: tl.tensor, heads: tl.tensor) -> tl.tensor:
    value = tl.load(values + at.entry * heads + at.column, at.mask, 0)
    return tl.where(value != value, float("inf"), value)


@inline
def _exponential(at: Tile, values: tl.tensor, heads: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """A row that is all -inf is not shifted, so that its total is 0 and not NaN."""
    shift = tl.load(largest + at.row * heads + at.column, at.mask, 0)
    value = tl.load(values + at.entry * heads + at.column, at.mask, 0)
    return tl.exp(value - tl.where(shift == float("-inf"), 0.0, shift))


@inline
def _normalised(
    at: Tile, values: tl.tensor, heads: tl.tensor, largest: tl.tensor, totals: tl.tensor
) -> tl.tensor:
    total = tl.load(totals + at.row * heads + at.column, at.mask, 0)
    return divide(_exponential(at, values, heads, largest), tl.where(total == 0, 1.0, total))


@inline
def _product(at: Tile, grad: tl.tensor, result: tl.tensor, heads: tl.tensor) -> tl.tensor:
    place = at.entry * heads + at.column
    return tl.load(grad + place, at.mask, 0) * tl.load(result + place, at.mask, 0)


@inline
def _centred(
    at: Tile, grad: tl.tensor, result: tl.tensor, heads: tl.tensor, means: tl.tensor
) -> tl.tensor:
    place = at.entry * heads + at.column
    mean = tl.load(means + at.row * heads + at.column, at.mask, 0)
    return (tl.load(grad + place, at.mask, 0) - mean) * tl.load(result + place, at.mask, 0)
