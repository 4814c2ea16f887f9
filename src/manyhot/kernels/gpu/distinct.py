"""Find the distinct IDs of a batch by sorting, without waiting to learn how many they are."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.grouping import narrowed
from manyhot.kernels.gpu.jit import blocks, kernel, own_items, run

_BLOCK = 512


class SortedIds(NamedTuple):
    """Each distinct (field, ID) once, in rising order. Only the first `in_use[0]` are set.

    ID i occurs at the places `order[starts[i]:starts[i + 1]]`, which rise, and `inverse` says
    which is at each place.
    """

    fields: Tensor
    ids: Tensor
    in_use: Tensor
    starts: Tensor
    order: Tensor
    inverse: Tensor


def find_distinct(fields: Tensor, ids: Tensor, field_count: int) -> SortedIds:
    """`fields` is int32 and below `field_count`, and `ids` int64."""
    ids, order = ids.sort(stable=True)
    is_first = torch.ones_like(ids, dtype=torch.bool)
    if field_count > 1:
        again = narrowed(fields, field_count)[order].sort(stable=True).indices
        ids = ids[again]
        order = order[again]
        fields = fields[order]
        torch.logical_or(ids[1:] != ids[:-1], fields[1:] != fields[:-1], out=is_first[1:])
    else:
        torch.ne(ids[1:], ids[:-1], out=is_first[1:])
    size = len(ids)
    found = SortedIds(
        fields=torch.empty_like(fields),
        ids=torch.empty_like(ids),
        in_use=ids.new_zeros(1),
        starts=ids.new_zeros(size + 1),
        order=order,
        inverse=torch.empty_like(ids),
    )
    run(_pack, blocks(size, _BLOCK), fields, ids, is_first.cumsum(0), size, *found, _BLOCK)
    return found


@kernel("count")
def _pack(
    sorted_fields: tl.tensor,
    sorted_ids: tl.tensor,
    numbers: tl.tensor,
    count: tl.tensor,
    fields: tl.tensor,
    ids: tl.tensor,
    in_use: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    inverse: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    live = i < count
    is_end = i == count - 1
    number = tl.load(numbers + i, live, 0) - 1
    is_last = live & (tl.load(numbers + i + 1, live & ~is_end, 0) - 1 != number)
    tl.store(inverse + tl.load(order + i, live, 0), number, live)
    tl.store(fields + number, tl.load(sorted_fields + i, is_last, 0), is_last)
    tl.store(ids + number, tl.load(sorted_ids + i, is_last, 0), is_last)
    tl.store(starts + number + 1, i + 1, is_last)
    tl.store(in_use + i * 0, number + 1, is_end)
