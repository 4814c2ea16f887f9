"""The bags of a lookup on a GPU."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from manyhot.bags import check_offsets
from manyhot.table.backend import BaggedIds


class GpuBags(NamedTuple):
    """The bags' `offsets`, and for each ID its bag's number and its field, below `field_count`."""

    offsets: Tensor
    numbers: Tensor
    fields: Tensor
    field_count: int


def bags_of(bagged: BaggedIds) -> GpuBags:
    """Offsets are copied and checked, and that check waits."""
    device = bagged.ids.device
    entries = torch.arange(len(bagged.ids), device=device)
    if bagged.offsets is None:
        offsets = torch.arange(bagged.samples * bagged.fields + 1, device=device) * bagged.length
        numbers = entries // max(bagged.length, 1)
    else:
        offsets = bagged.offsets.clone()
        check_offsets("offsets", offsets, len(entries))
        numbers = torch.searchsorted(offsets[1:], entries, right=True)
    columns = numbers // max(bagged.samples, 1) if bagged.by_field else numbers % bagged.fields
    if bagged.numbers is None:
        return GpuBags(offsets, numbers, columns.int(), bagged.fields)
    fields = uploaded_fields(bagged.numbers, device)[columns]
    return GpuBags(offsets, numbers, fields, bagged.numbers[-1] + 1)


def single_ids(fields: Tensor, field_count: int) -> GpuBags:
    """A bag for each ID, given its field."""
    offsets = torch.arange(len(fields) + 1, device=fields.device)
    return GpuBags(offsets, offsets[:-1], fields, field_count)


@functools.lru_cache(maxsize=1024)
def uploaded_fields(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """They are kept, since each upload would wait."""
    return torch.tensor(numbers, dtype=torch.int32, device=device)
