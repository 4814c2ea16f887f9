"""Count, field by field, the IDs of a lookup and those that found a row."""

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.cpu import index
from manyhot.kernels.gpu.jit import blocks, kernel, own_items, run

_BLOCK = 1024
_PADDING = tl.constexpr(index.PADDING)
_NO_FIELD = tl.constexpr(torch.iinfo(torch.int32).max)


def tally(
    fields: Tensor,
    rows: Tensor,
    inverse: Tensor | None,
    repeats: Tensor | None,
    first_new: int,
    known_fields: Tensor,
    totals: Tensor,
) -> None:
    """As the CPU's, with a field for each ID. `inverse` leads from an ID to its place in `rows`."""
    count = len(fields)
    arguments = fields, rows, inverse, repeats, count, first_new, known_fields, len(known_fields)
    run(_tally, blocks(count, _BLOCK), *arguments, totals, _BLOCK)


@kernel("count", "first_new", "known")
def _tally(
    fields: tl.tensor,
    rows: tl.tensor,
    inverse: tl.tensor,
    repeats: tl.tensor,
    count: tl.tensor,
    first_new: tl.tensor,
    known_fields: tl.tensor,
    known: tl.tensor,
    totals: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    live = i < count
    row = tl.load(rows + (i if inverse is None else tl.load(inverse + i, live, 0)), live, _PADDING)
    times = live.to(tl.int64) if repeats is None else tl.load(repeats + i, live, 0)
    hits = tl.where((row >= 0) & (row < first_new), times, 0)
    field = tl.where(row == _PADDING, _NO_FIELD, tl.load(fields + i, live, 0))
    # A block adds each of its fields up first, since atomics on one address take turns.
    least = tl.min(field, 0)
    while least != _NO_FIELD:
        place = least * 0
        left = known
        while left > 1:
            half = left // 2
            place += tl.where(tl.load(known_fields + place + half) <= least, half, 0)
            left -= half
        tl.atomic_add(totals + 2 * place, tl.sum(tl.where(field == least, times, 0), 0))
        tl.atomic_add(totals + 2 * place + 1, tl.sum(tl.where(field == least, hits, 0), 0))
        field = tl.where(field == least, _NO_FIELD, field)
        least = tl.min(field, 0)
