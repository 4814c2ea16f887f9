"""Checks of arguments. A wrong type is a TypeError, a bad index an IndexError, else ValueError."""

import torch
from torch import Tensor

from manyhot import bags
from manyhot.kernels.tensors import as_array, is_plain

INDEX_TYPES = (torch.int32, torch.int64)
FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_tensor(
    name: str, x: object, dtypes: tuple[torch.dtype, ...] | None = None, axes: int | None = None
) -> None:
    """Reads no values, so it also runs while a graph is traced."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, neither sparse nor nested")
    if dtypes is not None and x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if axes is not None and x.dim() != axes:
        raise ValueError(f"{name} must be {axes}-dimensional, but has shape {tuple(x.shape)}")


def check_offsets(name: str, offsets: Tensor, entries: int) -> None:
    # NumPy needs a tenth of the time that torch does.
    if offsets.is_cpu and is_plain(offsets) and offsets.is_contiguous():
        bags.check_offsets(name, as_array(offsets), entries)
    else:
        bags.check_offsets(name, offsets, entries)


def check_range(name: str, indices: Tensor, size: int | None) -> int:
    """Return the least size that holds the indices."""
    low, high = torch.stack(indices.aminmax()).tolist() if indices.numel() else (0, -1)
    if low < 0 or (size is not None and high >= size):
        limit = "below 0" if low < 0 else f"out of range for size {size}"
        raise IndexError(f"{name} holds {low if low < 0 else high}, which is {limit}")
    return high + 1


def any_true(flags: Tensor) -> Tensor:
    # Many times faster than `any` on the CPU.
    return flags.view(torch.uint8).max() if flags.numel() else flags.any()
