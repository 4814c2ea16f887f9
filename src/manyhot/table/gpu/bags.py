"""The bags of a lookup on a GPU."""

import functools

import torch
from torch import Tensor

from manyhot.kernels.gpu.keys import Keys
from manyhot.table.backend import BaggedIds


def keys_of(bagged: BaggedIds, padding_id: int | None) -> Keys:
    numbers = None if bagged.numbers is None else _uploaded(bagged.numbers, bagged.ids.device)
    length = max(bagged.length, 1) if bagged.offsets is None else bagged.samples * bagged.fields
    stride = max(bagged.samples, 1) if bagged.by_field else 1
    return Keys(
        bagged.ids, None, bagged.offsets, length, stride, bagged.fields, numbers, padding_id
    )


def offsets_of(bagged: BaggedIds) -> Tensor:
    if bagged.offsets is not None:
        return bagged.offsets
    bags = bagged.samples * bagged.fields
    return torch.arange(bags + 1, device=bagged.ids.device) * bagged.length


# They are kept, since each upload would wait, and a captured graph may read them.
@functools.cache
def _uploaded(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=device)
