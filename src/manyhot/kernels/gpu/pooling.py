"""Reduce each row's entries to one, for `mh.pool` and for a table's bags."""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.cpu import index
from manyhot.kernels.gpu.elementary import read
from manyhot.kernels.gpu.jit import constant, inline
from manyhot.kernels.gpu.segments import Tile, map_entries, reduce_rows, sum_columns

_PADDING = tl.constexpr(index.PADDING)
# A winner is found as the largest rank: its entry, complemented to prefer the first.
_ENTRY_BITS = tl.constexpr(2**48 - 1)


class RowSource(NamedTuple):
    """Rows to be read. Entry i's starts at `memory[stride * places[i]]`, or else at `stride * i`.

    A negative place reads as zeros. An entry whose place is PADDING is never chosen.
    """

    memory: Tensor
    stride: tl.constexpr
    places: Tensor | None

    @property
    def real(self) -> torch.dtype:
        """The type in which its numbers are read."""
        return torch.promote_types(self.memory.dtype, torch.float32)


class Pooled(NamedTuple):
    """What backward needs: each row's factor, or the entry that each result came from, or -1."""

    scales: Tensor | None
    winners: Tensor | None


def pool(
    values: Tensor,
    weights: Tensor | None,
    offsets: Tensor,
    mode: str,
    pad_value: float,
    out: Tensor,
) -> None:
    source, width = RowSource(values, constant(values.shape[1]), None), values.shape[1]
    pooled = prepare(source, weights, offsets, len(values), width, mode)
    pool_rows(source, weights, offsets, len(values), pooled, out)
    if pad_value:
        out.masked_fill_((offsets[1:] == offsets[:-1])[:, None], pad_value)


def pool_backward(
    grad: Tensor,
    values: Tensor,
    weights: Tensor | None,
    offsets: Tensor,
    mode: str,
    grad_values: Tensor,
    grad_weights: Tensor,
) -> None:
    source, width = RowSource(values, constant(values.shape[1]), None), values.shape[1]
    pooled = prepare(source, weights, offsets, len(values), width, mode)
    map_entries(share, (grad, constant(width), weights, *pooled), offsets, grad_values)
    if weights is not None:
        weight_gradient(source, weights, offsets, mode, pooled.scales, grad, grad_weights)


def prepare(
    source: RowSource, weights: Tensor | None, offsets: Tensor, entries: int, width: int, mode: str
) -> Pooled:
    if mode == "sum":
        return Pooled(None, None)
    rows = len(offsets) - 1
    if mode in ("mean", "sqrtn"):
        totals = offsets.diff().double()
        if weights is not None:
            terms = weights.double() ** (1 if mode == "mean" else 2)
            reduce_rows(fetch, (terms, 1, None), offsets, entries, totals[:, None])
        scales = 1 / (totals if mode == "mean" else totals.sqrt())
        return Pooled(scales.masked_fill_(totals == 0, 0).to(source.real), None)

    ranks = offsets.new_empty(rows, width if mode == "max" else 1)
    if mode == "max":
        largest = source.memory.new_empty(rows, width, dtype=source.real)
        reduce_rows(_comparable, (*source,), offsets, entries, largest, lowest=-math.inf)
        reduce_rows(
            _rank_largest, (*source, largest, constant(width)), offsets, entries, ranks, lowest=-1
        )
    else:
        rank = _rank_first if mode == "first" else _rank_last
        reduce_rows(rank, (source.places,), offsets, entries, ranks, lowest=-1)
    winners = torch.where(ranks < 0, -1, (ranks if mode == "last" else ~ranks) & _ENTRY_BITS.value)
    return Pooled(None, winners.expand(rows, width).contiguous())


def pool_rows(
    source: RowSource,
    weights: Tensor | None,
    offsets: Tensor,
    entries: int,
    pooled: Pooled,
    out: Tensor,
) -> None:
    if pooled.winners is None:
        reduce_rows(_weighted, (*source, weights), offsets, entries, out, scales=pooled.scales)
    else:
        map_entries(_winning, (*source, pooled.winners, constant(out.shape[1])), None, out)


def weight_gradient(
    source: RowSource,
    weights: Tensor,
    offsets: Tensor,
    mode: str,
    scales: Tensor | None,
    grad: Tensor,
    out: Tensor,
) -> None:
    width, dots = grad.shape[1], out[:, None]
    sum_columns(_dot, (*source, grad, constant(width)), offsets, width, 1.0, dots)
    if scales is not None:
        # The weights also set their row's scale.
        results = out.new_empty(len(scales), 1)
        reduce_rows(_weighted, (out, 1, None, weights), offsets, len(out), results, scales=scales)
        root_weights = weights if mode == "sqrtn" else None
        map_entries(_through_scales, (out, root_weights, scales, results), offsets, dots)


@inline
def fetch(at: Tile, memory: tl.tensor, stride: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The term that reads a `RowSource`."""
    place = at.entry if places is None else tl.load(places + at.entry, at.live, -1)
    pointer = memory + place * stride + at.column
    if memory.dtype.element_ty.primitive_bitwidth == 16:
        value = read(pointer, at.mask & (place >= 0), tl.float32)
    else:
        value = tl.load(pointer, at.mask & (place >= 0), 0)
    return value


@inline
def share(
    at: Tile,
    grad: tl.tensor,
    width: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    winners: tl.tensor,
) -> tl.tensor:
    """The term that gives an entry its part of its row's gradient."""
    value = fetch(Tile(at.row, at.row, at.column, at.live, at.mask), grad, width, None)
    if scales is not None:
        value *= tl.load(scales + at.row, at.live, 0)
    if weights is not None:
        value *= tl.load(weights + at.entry, at.live, 0)
    if winners is not None:
        winner = tl.load(winners + at.row * width + at.column, at.mask, -1)
        value = tl.where(winner == at.entry, value, 0)
    return value


@inline
def _weighted(
    at: Tile, memory: tl.tensor, stride: tl.tensor, places: tl.tensor, weights: tl.tensor
) -> tl.tensor:
    value = fetch(at, memory, stride, places)
    if weights is not None:
        value *= tl.load(weights + at.entry, at.live, 0)
    return value


@inline
def _unless_padding(at: Tile, places: tl.tensor, value: tl.tensor, other: tl.tensor) -> tl.tensor:
    if places is not None:
        value = tl.where(tl.load(places + at.entry, at.live, 0) == _PADDING, other, value)
    return value


@inline
def _comparable(at: Tile, memory: tl.tensor, stride: tl.tensor, places: tl.tensor) -> tl.tensor:
    value = fetch(at, memory, stride, places)
    return _unless_padding(at, places, tl.where(value != value, float("inf"), value), float("-inf"))


@inline
def _rank_first(at: Tile, places: tl.tensor) -> tl.tensor:
    return _unless_padding(at, places, at.entry ^ _ENTRY_BITS, -1)


@inline
def _rank_last(at: Tile, places: tl.tensor) -> tl.tensor:
    return _unless_padding(at, places, at.entry, -1)


@inline
def _rank_largest(
    at: Tile,
    memory: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
    largest: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """The rank of each entry that has its row's largest value. A NaN wins, as in torch."""
    value, rank = fetch(at, memory, stride, places), _rank_first(at, places)
    is_largest = value == tl.load(largest + at.row * width + at.column, at.mask, 0)
    return tl.where(value != value, rank + _ENTRY_BITS + 1, tl.where(is_largest, rank, -1))


@inline
def _winning(
    at: Tile,
    memory: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
    winners: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    winner = tl.load(winners + at.row * width + at.column, at.mask, -1)
    return fetch(Tile(winner, at.row, at.column, winner >= 0, at.mask), memory, stride, places)


@inline
def _dot(
    at: Tile,
    head: tl.tensor,
    memory: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
    grad: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    incoming = tl.load(grad + at.row * width + at.column, at.mask, 0)
    return incoming * fetch(at, memory, stride, places)


@inline
def _through_scales(
    at: Tile, dots: tl.tensor, root_weights: tl.tensor, scales: tl.tensor, results: tl.tensor
) -> tl.tensor:
    scale, result = tl.load(scales + at.row, at.live, 0), tl.load(results + at.row, at.live, 0)
    if root_weights is not None:
        result *= scale * tl.load(root_weights + at.entry, at.live, 0)
    return scale * (tl.load(dots + at.entry, at.live, 0) - result)
