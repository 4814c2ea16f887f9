"""Find and arrange equal indices, by torch's sort."""

import torch
from torch import Tensor

from manyhot.kernels.gpu.pooling import fetch
from manyhot.kernels.gpu.segments import reduce_rows


def transpose_pattern(
    offsets: Tensor, columns: Tensor, new_offsets: Tensor, order: Tensor, rows: Tensor
) -> None:
    """Sort entries by column, stably. `order` gets their old places, and `rows` their rows."""
    ordered, places = narrowed(columns, len(new_offsets)).sort(stable=True)
    order.copy_(places)
    bounds = torch.arange(len(new_offsets), dtype=ordered.dtype, device=columns.device)
    torch.searchsorted(ordered, bounds, out=new_offsets)
    torch.searchsorted(offsets[1:], order, right=True, out=rows)


def has_repeats(indices: Tensor, size: int) -> bool:
    """Whether any of `indices`, which lie in range(size), comes twice."""
    ordered = narrowed(indices, size).sort().values
    return bool((ordered[1:] == ordered[:-1]).any())


def merge_repeats(indices: Tensor, rows: Tensor, distinct: Tensor, merged: Tensor) -> int:
    """Sum the `rows` of equal indices, and return how many indices differ."""
    ordered, order = indices.sort(stable=True)
    bounds = torch.ones(len(indices) + 1, dtype=torch.bool, device=indices.device)
    torch.ne(ordered[1:], ordered[:-1], out=bounds[1:-1])
    starts = bounds.nonzero().flatten()
    count = len(starts) - 1
    distinct[:count] = ordered[starts[:-1]]
    reduce_rows(fetch, (rows, rows.shape[1], order), starts, len(order), merged[:count])
    return count


def narrowed(indices: Tensor, size: int) -> Tensor:
    """In the least type that holds range(size), since a radix sort takes a pass for each byte."""
    fitting = (x for x in (torch.uint8, torch.int16, torch.int32) if size <= torch.iinfo(x).max)
    return indices.to(next(fitting, torch.int64))
