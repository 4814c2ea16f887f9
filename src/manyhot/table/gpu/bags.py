"""The bags of a lookup on a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from manyhot.bags import check_offsets


class GpuBags(NamedTuple):
    """The bags' `offsets`, and for each ID its bag's number and its field, below `field_count`."""

    offsets: Tensor
    numbers: Tensor
    fields: Tensor
    field_count: int


def even_bags(samples: int, fields: int, length: int, device: torch.device) -> GpuBags:
    offsets = torch.arange(samples * fields + 1, device=device) * length
    numbers = torch.arange(samples * fields * length, device=device) // max(length, 1)
    return GpuBags(offsets, numbers, (numbers % fields).int(), fields)


def uneven_bags(offsets: Tensor, fields: int, size: int) -> GpuBags:
    """Bags from the offsets of `size` IDs, which are copied and checked. The check waits."""
    offsets = offsets.clone()
    check_offsets("offsets", offsets, size)
    numbers = torch.searchsorted(offsets[1:], torch.arange(size, device=offsets.device), right=True)
    return GpuBags(offsets, numbers, (numbers % fields).int(), fields)


def single_ids(fields: Tensor, field_count: int) -> GpuBags:
    """A bag for each ID, given its field."""
    offsets = torch.arange(len(fields) + 1, device=fields.device)
    return GpuBags(offsets, offsets[:-1], fields, field_count)
