"""Add up the gradient of each distinct key of a batch, and hand the sum straight to its use.

A *finish* is an `inline` function `(sums, leader, live, column, *arguments)`, which gets a tile of
sums with a row for each leader. Sums run in an order that the keys' positions alone fix, so they
repeat bit for bit, whichever program takes them.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.gpu.distinct import Distinct
from manyhot.kernels.gpu.jit import (
    any_of,
    blocks,
    constant,
    inline,
    kernel,
    most_programs,
    own_items,
    run,
    tickets,
)
from manyhot.kernels.gpu.keys import bag_at
from manyhot.kernels.gpu.pooling import share
from manyhot.kernels.gpu.segments import Tile

# A finish gets rows up to this width whole.
MOST_COLUMNS = 1024
# One tile adds up several keys that occur this seldom. The others are cut into pieces, each for a
# program of its own, and a key of several pieces is joined afterwards.
_SELDOM = 8
_PIECE = 128
_PLAN_BLOCK = 1024
_SELDOM_TILE = 512
_PIECE_TILE = 2048
_MOST_STEPS = 32
_PIECE_WARPS = 2
# The lengths of the three lists, among a lookup's `counters`.
_SELDOM_KEYS, _PIECES, _JOINS = map(tl.constexpr, range(8, 11))
# An item of a list: a leader, its run among the sorted positions, and the row of a partial sum.
_ITEM = tl.constexpr(4)


class Groups(NamedTuple):
    """A batch's `leaders` in rising order, the position of each, and three lists of work."""

    leaders: Tensor
    order: Tensor
    items: Tensor
    counters: Tensor


class Shares(NamedTuple):
    """A gradient with a row for each bag, and what `pooling.share` needs to deal it out.

    A position's bag is in `bags`, or else each has `length` positions.
    """

    grad: Tensor
    bags: Tensor | None = None
    length: int = 1
    weights: Tensor | None = None
    scales: Tensor | None = None
    winners: Tensor | None = None


def group(distinct: Distinct) -> Groups:
    leaders, order = distinct.leaders.sort(stable=True)
    count = order.shape[0]
    items = distinct.counts.new_empty((2 * count + count // _PIECE) * _ITEM.value)
    arguments = leaders, distinct.counts, count, items, distinct.counters
    run(_plan, blocks(count, _PLAN_BLOCK), *arguments, _SELDOM, _PIECE, _PLAN_BLOCK)
    return Groups(leaders, order, items, distinct.counters)


def add_up(
    groups: Groups, shares: Shares, partials: Tensor, finish: Any, arguments: tuple[Any, ...]
) -> None:
    """Finish each key's sum. `partials` only gives the type of the arithmetic."""
    count = groups.order.shape[0]
    width = shares.grad.shape[-1]
    columns = lanes_for(width, MOST_COLUMNS)
    most = most_programs(partials.device)
    partials = partials.new_empty(2 * blocks(count, _PIECE), width)
    shared = *groups, count, partials, (*shares,), finish, arguments, width, columns
    steps = min(_PIECE_TILE // columns, _MOST_STEPS)
    height = max(_SELDOM_TILE // columns, 1)
    # Without fused multiply-adds, a rule rounds as on the CPU.
    plain = {"enable_fp_fusion": False}
    run(_sum_pieces, min(count // _SELDOM, most), *shared, steps, num_warps=_PIECE_WARPS, **plain)
    run(_sum_seldom, min(blocks(count, height), most), *shared, height, _SELDOM, **plain)
    run(_join_pieces, min(count // _PIECE, most // 8 + 1), *shared, steps, _PIECE, **plain)


def add_into(groups: Groups, shares: Shares, targets: Tensor, out: Tensor) -> None:
    """Write each key's sum to the row of `out` that `targets` has at its leader, if any."""
    add_up(groups, shares, out, _keep, (targets, out, constant(out.shape[1])))


def finish_each(sums: Tensor, finish: Any, arguments: tuple[Any, ...]) -> None:
    """Finish rows that are added up already. This finish gets pointers to them, and no columns."""
    count, width = sums.shape
    height = max(_SELDOM_TILE // lanes_for(width, MOST_COLUMNS), 1)
    shape = count, width, height
    run(_each, blocks(count, height), sums, finish, arguments, *shape, enable_fp_fusion=False)


@kernel("count")
def _plan(
    leaders: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    items: tl.tensor,
    counters: tl.tensor,
    seldom: tl.constexpr,
    piece: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """List the work for each key's run. A long run is cut at the multiples of `piece`.

    Between two of those, one long run may go on and one may start. Each has a partial sum.
    """
    i = own_items(size)
    leader = tl.load(leaders + i, i < count, 0).to(tl.int32)
    live = (i < count) & (leader < count)
    is_head = live & (tl.load(leaders + i - 1, live & (i > 0), -1) != leader)
    times = tl.load(counts + leader, live, 0)
    is_long = times > piece
    is_cut = is_long & (i % piece == 0)
    stop = tl.where(is_long, tl.minimum(i // piece * piece + piece, count), i + times)
    partial = tl.where(is_long, i // piece * 2 + is_head.to(tl.int64), -1)
    apart = tl.cast(count, tl.int64) * _ITEM
    is_piece = is_cut | (is_head & (times > seldom))
    _enlist(items, counters + _SELDOM_KEYS, is_head & (times <= seldom), leader, i, stop, partial)
    _enlist(items + apart, counters + _PIECES, is_piece, leader, i, stop, partial)
    _enlist(items + 2 * apart, counters + _JOINS, is_head & is_long, leader, i, i + times, partial)


@inline
def _enlist(
    items: tl.tensor,
    counter: tl.tensor,
    flags: tl.tensor,
    leader: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    partial: tl.tensor,
) -> None:
    if any_of(flags):
        item = items + tickets(counter, flags) * _ITEM
        tl.store(item, leader, flags)
        tl.store(item + 1, start.to(tl.int32), flags)
        tl.store(item + 2, stop.to(tl.int32), flags)
        tl.store(item + 3, partial.to(tl.int32), flags)


@inline
def _share_at(
    entry: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    width: tl.constexpr,
    grad: tl.tensor,
    bags: tl.tensor,
    length: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    winners: tl.tensor,
) -> tl.tensor:
    bag = bag_at(entry, live, bags, None, length).to(tl.int64)
    at = Tile(entry, bag, column, live, live & (column < width))
    return share(at, grad, width, weights, scales, winners)


@kernel("count")
def _sum_seldom(
    leaders: tl.tensor,
    order: tl.tensor,
    items: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    shares: tl.tuple,
    finish: tl.constexpr,
    arguments: tl.tuple,
    width: tl.constexpr,
    columns: tl.constexpr,
    height: tl.constexpr,
    seldom: tl.constexpr,
) -> None:
    listed = tl.load(counters + _SELDOM_KEYS)
    done = tl.program_id(0).to(tl.int64) * height
    while done < listed:
        number = done + tl.arange(0, height)[:, None]
        live = number < listed
        item = items + number * _ITEM
        leader = tl.load(item, live, 0)
        start = tl.load(item + 1, live, 0)
        stop = tl.load(item + 2, live, 0)
        for first in range(0, width, columns):
            column = first + tl.arange(0, columns)[None, :]
            total = tl.full((height, columns), 0, partials.dtype.element_ty)
            for step in tl.static_range(seldom):
                occurs = start + step < stop
                entry = tl.load(order + start + step, occurs, 0)
                total += _share_at(entry, occurs, column, width, *shares)
            finish(total, leader, live, column, *arguments)
        done += tl.num_programs(0) * height


@kernel("count")
def _sum_pieces(
    leaders: tl.tensor,
    order: tl.tensor,
    items: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    shares: tl.tuple,
    finish: tl.constexpr,
    arguments: tl.tuple,
    width: tl.constexpr,
    columns: tl.constexpr,
    steps: tl.constexpr,
) -> None:
    listed = tl.load(counters + _PIECES)
    number = tl.program_id(0).to(tl.int64)
    while number < listed:
        item = items + (count + number) * _ITEM
        leader = tl.load(item) + tl.full((1, 1), 0, tl.int32)
        start = tl.load(item + 1)
        stop = tl.load(item + 2)
        partial = tl.load(item + 3).to(tl.int64)
        for first in range(0, width, columns):
            column = first + tl.arange(0, columns)[None, :]
            total = tl.full((steps, columns), 0, partials.dtype.element_ty)
            for done in range(start, stop, steps):
                at = done + tl.arange(0, steps)[:, None]
                # A run's last piece ends where the leader changes.
                occurs = tl.load(leaders + at, at < stop, -1) == leader
                entry = tl.load(order + at, at < stop, 0)
                total += _share_at(entry, occurs, column, width, *shares)
            sums = tl.sum(total, 0)[None, :]
            tl.store(partials + partial * width + column, sums, (partial >= 0) & (column < width))
            if partial < 0:
                finish(sums, leader, leader >= 0, column, *arguments)
        number += tl.num_programs(0)


@kernel("count")
def _join_pieces(
    leaders: tl.tensor,
    order: tl.tensor,
    items: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    shares: tl.tuple,
    finish: tl.constexpr,
    arguments: tl.tuple,
    width: tl.constexpr,
    columns: tl.constexpr,
    steps: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    listed = tl.load(counters + _JOINS)
    number = tl.program_id(0).to(tl.int64)
    while number < listed:
        item = items + (count + number + count) * _ITEM
        leader = tl.load(item) + tl.full((1, 1), 0, tl.int32)
        start = tl.load(item + 1) // piece
        stop = (tl.load(item + 2) + piece - 1) // piece
        for first in range(0, width, columns):
            column = first + tl.arange(0, columns)[None, :]
            total = tl.full((steps, columns), 0, partials.dtype.element_ty)
            for done in range(start, stop, steps):
                at = done + tl.arange(0, steps)[:, None]
                partial = 2 * at.to(tl.int64) + (at == start).to(tl.int64)
                mask = (at < stop) & (column < width)
                total += tl.load(partials + partial * width + column, mask, 0)
            finish(tl.sum(total, 0)[None, :], leader, leader >= 0, column, *arguments)
        number += tl.num_programs(0)


@kernel("count")
def _each(
    sums: tl.tensor,
    finish: tl.constexpr,
    arguments: tl.tuple,
    count: tl.tensor,
    width: tl.constexpr,
    height: tl.constexpr,
) -> None:
    row = own_items(height)[:, None]
    finish(sums + row * width, row, row < count, None, *arguments)


@inline
def _keep(
    sums: tl.tensor,
    leader: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
) -> None:
    target = tl.load(targets + leader, live, -1)
    tl.store(out + target * width + column, sums, (target >= 0) & (column < width))
