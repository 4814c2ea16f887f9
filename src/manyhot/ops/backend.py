"""The one place that picks the kernels for a device.

A back end is a list of modules whose launchers go by the same names. A launcher takes contiguous
inputs, already checked, and writes into outputs that its caller allocates.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.ops.arguments import check_one_device

_FAMILIES = ("attention", "fun_hash", "grouping", "pooling", "softmax")
_NUMBA = (*(f"manyhot.kernels.cpu.{x}" for x in _FAMILIES), "manyhot.fusion.numba_loop")
_TRITON = (*(f"manyhot.kernels.gpu.{x}" for x in _FAMILIES), "manyhot.fusion.triton_loop")
_GPU_TYPE = "cuda"
# The CPU kernels' `storage_types` explains the first three.
_STORED_AS = {
    torch.float16: "i2",
    torch.bfloat16: "u2",
    torch.bool: "u1",
    torch.float32: "f4",
    torch.float64: "f8",
    torch.int64: "i8",
}
_HUGE_PAGE = 2**21


def has_kernels(device: torch.device) -> bool:
    return device.type in ("cpu", _GPU_TYPE)


def uses_triton(device: torch.device) -> bool:
    """Whether Triton's kernels serve this device, and not Numba's. Raises if neither can."""
    if not has_kernels(device):
        raise ValueError(f"manyhot has kernels for the CPU and for CUDA, but none for {device}")
    if device.type == _GPU_TYPE:
        return True
    backend = os.environ.get("MANYHOT_BACKEND") or "numba"
    if backend not in ("numba", "triton"):
        raise ValueError(f"MANYHOT_BACKEND must be numba or triton, not {backend!r}")
    if backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("on the CPU, MANYHOT_BACKEND=triton needs TRITON_INTERPRET=1")
    return backend == "triton"


def launch(name: str, *arguments: Any) -> Any:
    """Call the launcher `name` for the device of the tensors among `arguments`."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    check_one_device(*tensors)
    if not all(x.is_contiguous() and (x.data_ptr() or not x.numel()) for x in tensors):
        raise ValueError("a kernel needs contiguous tensors that have memory")
    if uses_triton(tensors[0].device):
        return _launcher(_TRITON, name)(*arguments)
    arrays = [_as_array(x) if isinstance(x, Tensor) else x for x in arguments]
    return _launcher(_NUMBA, name)(*arrays, threads=torch.get_num_threads())


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`new_empty`, but on huge pages: small ones cost more to fault in than to fill."""
    out = like.new_empty(shape, dtype=dtype)
    if out.is_cpu and out.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -out.data_ptr() % _HUGE_PAGE
        size = (out.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        start = ctypes.c_void_p(out.data_ptr() + skipped)
        _libc().madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return out


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _launcher(modules: tuple[str, ...], name: str) -> Callable[..., Any]:
    home = next(module for module in map(import_module, modules) if hasattr(module, name))
    launcher: Callable[..., Any] = getattr(home, name)
    return launcher


def _as_array(tensor: Tensor) -> Array:
    """Not by `Tensor.numpy`, which forbids for good to resize the caller's storage."""
    kind, address = _STORED_AS[tensor.dtype], tensor.data_ptr()
    if tensor.numel() == 0:
        return np.empty(tensor.shape, kind)
    interface = {"data": (address, False), "shape": tuple(tensor.shape), "typestr": f"={kind}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
