"""CPU tensors as the arrays that Numba's kernels take."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import debug_unwrap

from manyhot.arrays import Array

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# `storage_types` explains the first three.
_STORED_AS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float16: np.dtype(np.int16),
    torch.bfloat16: np.dtype(np.uint16),
    torch.bool: np.dtype(np.uint8),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
}
# NumPy's quickest way to an array at a given address is as a part of a buffer. It takes a buffer
# at address 0 for none.
_FIRST_ADDRESS = 1
_ALL_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(_FIRST_ADDRESS)


def is_plain(tensor: Tensor) -> bool:
    """Whether it has memory of its own, unlike the stand-ins of graphs and of `torch.func`."""
    return type(tensor) in _PLAIN_TYPES and debug_unwrap(tensor) is tensor


def as_array(tensor: Tensor) -> Array:
    """A contiguous tensor's memory, valid only while the caller keeps the tensor.

    Not by `Tensor.numpy`, which forbids for good to resize the tensor's storage.
    """
    address = tensor.data_ptr()
    kind = _STORED_AS[tensor.dtype]
    if address and tensor.is_contiguous():
        return np.ndarray(tensor.shape, kind, _ALL_MEMORY, address - _FIRST_ADDRESS)
    if tensor.numel():
        raise ValueError("a kernel needs contiguous tensors that have memory")
    return np.empty(tensor.shape, kind)


@functools.lru_cache(maxsize=1024)
def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from an array's first to its last."""
    spans = (step * (size - 1) for step, size in zip(strides, shape, strict=True))
    return 0 if 0 in shape else 1 + sum(spans)


def as_flat_array(tensor: Tensor) -> Array:
    """All the memory from a tensor's first element to its last, whatever its strides."""
    kind = _STORED_AS[tensor.dtype]
    length = extent(tensor.shape, tensor.stride())
    if length == 0:
        return np.empty(0, kind)
    address = tensor.data_ptr()
    if not address:
        raise ValueError("a kernel needs tensors that have memory")
    return np.ndarray(length, kind, _ALL_MEMORY, address - _FIRST_ADDRESS)
