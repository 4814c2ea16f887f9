"""Reach a table's rows, which lie in pages, and merge the bags' gradients into one row per ID."""

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.jit import blocks, constant, inline, kernel, own_items, run
from manyhot.kernels.gpu.pooling import Pooled, Source, fetch, share
from manyhot.kernels.gpu.segments import Tile, map_entries, reduce_rows

_BLOCK = 512


def locate(rows: Tensor, page_places: Tensor, page_bits: int, row_units: int) -> Tensor:
    """Each row's place, as a `Source` has it. Negative rows stay as they are."""
    out, count = torch.empty_like(rows), len(rows)
    run(_locate, blocks(count, _BLOCK), rows, count, page_places, page_bits, row_units, out, _BLOCK)
    return out


def gather(source: Source, out: Tensor) -> None:
    map_entries(fetch, (*source,), None, out)


def scatter(values: Tensor, target: Source) -> None:
    """The places must be distinct, and none negative."""
    map_entries(_put, (values, constant(values.shape[1]), *target), None, values, keep=False)


def merge(
    grad: Tensor,
    bags: Tensor | None,
    weights: Tensor | None,
    pooled: Pooled,
    starts: Tensor,
    order: Tensor,
    out: Tensor,
) -> None:
    """Sum each ID's shares. `bags` has each entry's row of `grad`, by default its own."""
    arguments = order, bags, grad, constant(grad.shape[1]), weights, *pooled
    reduce_rows(_occurrence, arguments, starts, len(order), out)


@kernel("count", "page_bits", "row_units")
def _locate(
    rows: tl.tensor,
    count: tl.tensor,
    page_places: tl.tensor,
    page_bits: tl.tensor,
    row_units: tl.tensor,
    out: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    row = tl.load(rows + i, i < count, -1)
    page = row >> page_bits
    place = tl.load(page_places + page, row >= 0, 0) + (row - (page << page_bits)) * row_units
    tl.store(out + i, tl.where(row >= 0, place, row), i < count)


@inline
def _put(
    at: Tile,
    values: tl.tensor,
    width: tl.tensor,
    memory: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
) -> tl.tensor:
    value = tl.load(values + at.entry * width + at.column, at.mask, 0)
    tl.store(memory + tl.load(places + at.entry, at.live, 0) * stride + at.column, value, at.mask)
    return value


@inline
def _occurrence(
    at: Tile,
    order: tl.tensor,
    bags: tl.tensor,
    grad: tl.tensor,
    width: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    winners: tl.tensor,
) -> tl.tensor:
    entry = tl.load(order + at.entry, at.live, 0)
    bag = entry if bags is None else tl.load(bags + entry, at.live, 0)
    return share(
        Tile(entry, bag, at.column, at.live, at.mask), grad, width, weights, scales, winners
    )
