"""The parameters and states that FSDP2 spreads over ranks, as DTensors."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: object) -> bool:
    # The module is slow to import, and without it there can be no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def gathered(tensor: Any) -> Tensor:
    """The whole of a tensor. For a DTensor, all its ranks must call this."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def local_part(tensor: Any) -> Tensor:
    """This rank's part of a tensor, in the same memory."""
    part: Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
    return part


def spread_like(value: Any, parameter: Any) -> Any:
    """A tensor that all ranks hold whole, cut up as `parameter` is, if that is a DTensor.

    Along an axis on which the two differ in length, every rank keeps all of it. A single number
    and anything that is no tensor stay as they are.
    """
    if not is_dtensor(parameter) or type(value) is not Tensor or value.dim() == 0:
        return value
    from torch.distributed.tensor import Replicate, distribute_tensor

    def fits(axis: int) -> bool:
        return bool(value.dim() == parameter.dim() and value.shape[axis] == parameter.shape[axis])

    placements = [x if x.is_shard() and fits(x.dim) else Replicate() for x in parameter.placements]
    with torch.no_grad():
        whole = value.to(parameter.device)
        return distribute_tensor(whole, parameter.device_mesh, placements, src_data_rank=None)
