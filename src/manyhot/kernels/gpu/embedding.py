"""Reach a table's rows, which lie in pages, and pool them into bags."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.cpu import index
from manyhot.kernels.gpu.elementary import write
from manyhot.kernels.gpu.jit import blocks, constant, inline, kernel, own_items, run
from manyhot.kernels.gpu.pooling import RowSource, fetch
from manyhot.kernels.gpu.segments import Tile, bounds_of, map_entries, own_block

# One thread goes through a whole bag, so longer ones are better cut into pieces.
LONGEST_BAG = 256
_BLOCK = 512
_MOST_COLUMNS = 128
# The numbers that a program pools, and how many of a bag's rows it has on their way at once.
_SINGLES_TILE = 2048
_BAGS_TILE = 512
_ROWS_AHEAD = 4
_PADDING = tl.constexpr(index.PADDING)


class Paging(NamedTuple):
    """Where rows lie. A row's *place* is its address, in units of `unit` cells.

    `root` holds the address of a list with the place of each page of 2**`page_bits` rows.
    """

    root: Tensor
    page_bits: tl.constexpr
    row_units: tl.constexpr
    unit: tl.constexpr


def locate(rows: Tensor, paging: Paging) -> Tensor:
    """Each row's place. Negative rows stay as they are."""
    out = torch.empty_like(rows)
    run(_locate, blocks(len(rows), _BLOCK), rows, len(rows), (*paging,), out, _BLOCK)
    return out


def gather(source: RowSource, column: int, out: Tensor) -> None:
    """Copy the rows' numbers from `column` on."""
    map_entries(_take, (constant(column), *source), None, out)


def scatter(values: Tensor, target: RowSource, column: int) -> None:
    """Set the rows' numbers from `column` on. The places must be distinct, and none negative."""
    arguments = values, constant(values.shape[1]), constant(column), *target
    map_entries(_put, arguments, None, values, keep=False)


def pool_bags(
    source: RowSource,
    weights: Tensor | None,
    offsets: Tensor | None,
    length: int,
    mode: str,
    out: Tensor,
) -> Tensor | None:
    """Pool bags that have `offsets`, or else this `length`, and return their `Pooled.scales`."""
    width = out.shape[-1]
    bags = out.numel() // width
    scales = None if mode == "sum" else out.new_empty(bags, dtype=source.real)
    are_single = offsets is None and length == 1
    columns = lanes_for(width, _MOST_COLUMNS)
    height = min((_SINGLES_TILE if are_single else _BAGS_TILE) // columns, _BLOCK)
    steps = 1 if are_single else _ROWS_AHEAD
    programs = blocks(bags, height) * blocks(width, columns)
    sizes = bags, length, 0 if source.places is None else source.places.shape[0]
    shape = width, mode == "sqrtn", steps, height, columns
    run(_pool_bags, programs, out, (*source,), weights, offsets, scales, *sizes, *shape)
    return scales


@inline
def place_of(
    row: tl.tensor, root: tl.tensor, page_bits: tl.tensor, row_units: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    pages = tl.load(root).to(tl.pointer_type(tl.int64))
    page = row >> page_bits
    place = tl.load(pages + page, row >= 0, 0) + (row - (page << page_bits)) * row_units
    return tl.where(row >= 0, place, row)


@kernel("count")
def _locate(
    rows: tl.tensor, count: tl.tensor, paging: tl.tuple, out: tl.tensor, size: tl.constexpr
) -> None:
    i = own_items(size)
    tl.store(out + i, place_of(tl.load(rows + i, i < count, -1), *paging), i < count)


@inline
def _take(
    at: Tile, first: tl.tensor, memory: tl.tensor, stride: tl.tensor, places: tl.tensor
) -> tl.tensor:
    return fetch(at, memory + first, stride, places)


@inline
def _put(
    at: Tile,
    values: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    memory: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
) -> tl.tensor:
    value = tl.load(values + at.entry * width + at.column, at.mask, 0)
    start = memory + tl.load(places + at.entry, at.live, 0) * stride + first
    tl.store(start + at.column, value, at.mask)
    return value


@kernel("bags", "length", "entries")
def _pool_bags(
    out: tl.tensor,
    source: tl.tuple,
    weights: tl.tensor,
    offsets: tl.tensor,
    scales: tl.tensor,
    bags: tl.tensor,
    length: tl.tensor,
    entries: tl.tensor,
    width: tl.constexpr,
    by_root: tl.constexpr,
    steps: tl.constexpr,
    height: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    real: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    block, across = own_block(width, columns)
    bag = block * height + tl.arange(0, height)[:, None]
    column = across[None, :]
    exists = bag < bags
    if offsets is None:
        first = bag * length
        end = tl.where(exists, first + length, 0)
        longest = 1 if steps == 1 else length
    else:
        first, end = bounds_of(offsets, entries, bag, exists)
        longest = tl.max(end - first).to(tl.int32)

    total = tl.full((height, columns), 0, real)
    size = tl.full((height, 1), 0, tl.float64)
    for done in range(0, longest, steps):
        for step in tl.static_range(steps):
            entry = first + done + step
            live = entry < end
            value = fetch(Tile(entry, bag, column, live, live & (column < width)), *source)
            weight = (tl.load(source[2] + entry, live, _PADDING) != _PADDING).to(real)
            if weights is not None:
                weight = tl.where(weight != 0, tl.load(weights + entry, live, 0), 0)
                value *= weight
            # A single row keeps its very bits, a negative zero's too.
            total = value if steps == 1 else total + value
            size += weight.to(tl.float64) * (weight.to(tl.float64) if by_root else 1)
    if scales is not None:
        scale = tl.where(size == 0, 0, 1 / (tl.sqrt(size) if by_root else size)).to(real)
        tl.store(scales + bag, scale, exists)
        total *= scale
    # The results must not push the frequent rows out of the cache.
    write(out + bag * width + column, total, exists & (column < width), "evict_first")
