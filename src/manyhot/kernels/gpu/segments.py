"""The three loops over rows of uneven length, which the other kernels fill in with a *term*.

A term is an `inline` function `(tile, *arguments)` that gives a value for each place of the tile.
Work is shared out by entries, so a long row never serialises a launch, and sums run in an order
that the offsets alone fix, so they repeat bit for bit.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.gpu.elementary import from_bits
from manyhot.kernels.gpu.jit import bits_of, blocks, inline, kernel, run

# Each place of a tile may hold a 64-bit address, so a larger one runs short of registers.
_TILE, _MOST_COLUMNS, _MOST_STEPS = 1024, 128, 64
# No program of a reduction goes round its loop more often than this.
_ROUNDS = 64


class Tile(NamedTuple):
    """A program's places, as blocks that broadcast together.

    `live` says which entries exist, and `mask` which places do.
    """

    entry: tl.tensor
    row: tl.tensor
    column: tl.tensor
    live: tl.tensor
    mask: tl.tensor


def map_entries(
    term: Any,
    arguments: tuple[Any, ...],
    offsets: Tensor | None,
    out: Tensor,
    *,
    keep: bool = True,
    **options: Any,
) -> None:
    """out[entry, column] = term. Without `offsets`, each entry is a row of its own.

    Unless `keep`, the term writes for itself, and `out` gives only the shape and the device.
    """
    entries, width = out.shape
    columns = lanes_for(width, _MOST_COLUMNS)
    programs = blocks(entries, _TILE // columns) * blocks(width, columns)
    sizes = _count_rows(offsets), entries, width, keep, _TILE // columns, columns
    run(_map, programs, term, arguments, offsets, out, *sizes, **options)


def sum_columns(
    term: Any, arguments: tuple[Any, ...], offsets: Tensor, depth: int, scale: float, out: Tensor
) -> None:
    """out[entry, head] = scale * the sum over `depth` columns. The term also takes `head`."""
    columns = lanes_for(depth, _MOST_COLUMNS)
    sizes = _count_rows(offsets), out.numel(), out.shape[1], depth, bits_of(scale)
    programs = blocks(out.numel(), _TILE // columns)
    run(_sum_columns, programs, term, arguments, offsets, out, *sizes, _TILE // columns, columns)


def reduce_rows(
    term: Any,
    arguments: tuple[Any, ...],
    offsets: Tensor,
    entries: int,
    out: Tensor,
    *,
    lowest: float | None = None,
    scale: float = 1.0,
    scales: Tensor | None = None,
) -> None:
    """out[row, column] = the sum over the row's entries, times `scale` and `scales[row]`.

    With `lowest`, which an empty row then gives, it is the largest term. None may be NaN.

    Rows are cut into pieces, and a second launch joins the pieces of those that have several.
    """
    (rows, width), steps = out.shape, 1
    columns = lanes_for(width, _MOST_COLUMNS)
    while 4 * steps <= min(entries // max(rows, 1), _TILE // columns, _MOST_STEPS):
        steps *= 4
    spans, piece = _TILE // (steps * columns), _ROUNDS * steps
    pieces = blocks(entries, piece) if entries > piece else 0
    partials, owners = out.new_empty(pieces, width), offsets.new_empty(pieces)
    shared = offsets, entries, out, partials, owners, width, piece, lowest
    programs = (blocks(pieces, spans) + blocks(rows, spans)) * blocks(width, columns)
    sizes = rows, pieces, bits_of(scale), spans, steps, columns
    run(_reduce, programs, term, arguments, scales, *shared, *sizes)
    run(_join, pieces * blocks(width, columns), *shared, 2 * _TILE // columns, columns)


def _count_rows(offsets: Tensor | None) -> int:
    return 0 if offsets is None else len(offsets) - 1


@inline
def row_of(offsets: tl.tensor, rows: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Each entry's row, by bisection, which stays among the rows whatever the entry."""
    row = entry * 0
    while rows > 1:
        half = rows // 2
        row += tl.where(tl.load(offsets + row + half) <= entry, half, 0)
        rows -= half
    return row


@inline
def bounds_of(offsets: tl.tensor, entries: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A row's first entry and its end, which stay among the entries whatever the offsets hold.

    Those are checked only once, and a write through `data` goes unnoticed.
    """
    first = tl.minimum(tl.maximum(tl.load(offsets + row, live, 0), 0), entries)
    return first, tl.minimum(tl.maximum(tl.load(offsets + row + 1, live, 0), 0), entries)


@inline
def own_block(width: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """This program's number along the rows, and its columns."""
    across = (width + columns - 1) // columns
    program = tl.program_id(0)
    return (program // across).to(tl.int64), program % across * columns + tl.arange(0, columns)


@kernel("rows", "entries")
def _map(
    term: tl.constexpr,
    arguments: tl.tuple,
    offsets: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    entries: tl.tensor,
    width: tl.constexpr,
    keep: tl.constexpr,
    height: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    block, across = own_block(width, columns)
    down = block * height + tl.arange(0, height)
    row = down if offsets is None else row_of(offsets, rows, down)
    entry, column = down[:, None], across[None, :]
    live = entry < entries
    mask = live & (column < width)
    value = term(Tile(entry, row[:, None], column, live, mask), *arguments)
    if keep:
        tl.store(out + entry * width + column, value, mask)


@kernel("rows", "pairs", "scale")
def _sum_columns(
    term: tl.constexpr,
    arguments: tl.tuple,
    offsets: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    pairs: tl.tensor,
    heads: tl.tensor,
    depth: tl.tensor,
    scale: tl.tensor,
    height: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    row = row_of(offsets, rows, pair // heads)[:, None]
    entry, head, live = (pair // heads)[:, None], (pair % heads)[:, None], (pair < pairs)[:, None]
    total = tl.full((height, columns), 0, out.dtype.element_ty)
    for first in range(0, depth, columns):
        column = first + tl.arange(0, columns)[None, :]
        mask = live & (column < depth)
        total += tl.where(mask, term(Tile(entry, row, column, live, mask), head, *arguments), 0)
    tl.store(out + pair, tl.sum(total, 1) * from_bits(scale).to(total.dtype), pair < pairs)


@kernel("entries", "rows", "pieces", "scale")
def _reduce(
    term: tl.constexpr,
    arguments: tl.tuple,
    scales: tl.tensor,
    offsets: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    owners: tl.tensor,
    width: tl.constexpr,
    piece: tl.constexpr,
    lowest: tl.constexpr,
    rows: tl.tensor,
    pieces: tl.tensor,
    scale: tl.tensor,
    spans: tl.constexpr,
    steps: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A row's first piece goes to `out`, and its later ones to `partials`.

    Each whole piece holds one entry that is a multiple of `piece`. That multiple numbers the piece
    after it, so no list of the pieces is needed. `owners` gets the row at each second piece.
    """
    block, across = own_block(width, columns)
    later_blocks = (pieces + spans - 1) // spans
    is_later = block < later_blocks
    span = tl.where(is_later, block, block - later_blocks) * spans + tl.arange(0, spans)
    exists = span < tl.where(is_later, pieces, rows)
    row = span
    if is_later:
        row = row_of(offsets, rows, span * piece)
    first, end = bounds_of(offsets, entries, row, exists)
    if is_later:
        end = tl.where(span * piece < first, 0, end)
        number = tl.maximum(span * piece - first, 0) // piece + 1
        first += number * piece
        tl.store(owners + span, tl.where((number == 1) & (first < end), row, -1), exists)
    end = tl.minimum(end, first + piece)

    total = tl.full((spans, steps, columns), 0 if lowest is None else lowest, out.dtype.element_ty)
    column = across[None, None, :]
    for done in range(0, tl.max(tl.maximum(end - first, 0), 0).to(tl.int32), steps):
        entry = first[:, None, None] + (done + tl.arange(0, steps))[None, :, None]
        live = entry < end[:, None, None]
        mask = live & (column < width)
        value = term(Tile(entry, row[:, None, None], column, live, mask), *arguments)
        if lowest is None:
            total += tl.where(mask, value, 0)
        else:
            total = tl.where(mask & (value > total), value, total)

    if lowest is None:
        result = tl.sum(total, 1) * from_bits(scale).to(total.dtype)
        if scales is not None:
            result *= tl.load(scales + row, exists, 0)[:, None]
    else:
        result = tl.max(total, 1)
    places = span[:, None] * width + across[None, :]
    kept = exists[:, None] & (across < width)[None, :]
    if is_later:
        tl.store(partials + places, result, kept)
    else:
        tl.store(out + places, result, kept)


@kernel("entries")
def _join(
    offsets: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    owners: tl.tensor,
    width: tl.constexpr,
    piece: tl.constexpr,
    lowest: tl.constexpr,
    steps: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    first, across = own_block(width, columns)
    row = tl.load(owners + first)
    if row >= 0:
        start, end = bounds_of(offsets, entries, row, row >= 0)
        count = (end - start - 1) // piece
        down, column = tl.arange(0, steps)[:, None], across[None, :]
        neutral = tl.full((steps, columns), 0 if lowest is None else lowest, out.dtype.element_ty)
        target = out + row * width + column + down * 0
        is_first = (down == 0) & (column < width)
        total = tl.load(target, is_first, neutral)
        for done in range(0, count.to(tl.int32), steps):
            mask = (done + down < count) & (column < width)
            value = tl.load(partials + (first + done + down) * width + column, mask, neutral)
            total = total + value if lowest is None else tl.maximum(total, value)
        result = tl.sum(total, 0) if lowest is None else tl.max(total, 0)
        tl.store(out + row * width + across, result, across < width)
