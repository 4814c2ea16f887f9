"""The one place that picks the kernels for a device.

A back end is a list of modules whose launchers go by the same names. A launcher takes contiguous
inputs, already checked, and writes into outputs that its caller allocates.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array

_CPU_MODULES = (
    *(
        f"manyhot.kernels.cpu.{x}"
        for x in ("attention", "fun_hash", "grouping", "pooling", "softmax")
    ),
    "manyhot.fusion.numba_loop",
)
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


def launch(name: str, *arguments: Any) -> Any:
    """Call the launcher `name` for the device of the tensors among `arguments`."""
    for tensor in arguments:
        if isinstance(tensor, Tensor) and not tensor.is_cpu:
            raise ValueError(f"manyhot has no kernels for tensors on {tensor.device}")
    arrays = [_as_array(x) if isinstance(x, Tensor) else x for x in arguments]
    return _launcher(_CPU_MODULES, name)(*arrays, threads=torch.get_num_threads())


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
    if not address or not tensor.is_contiguous():
        raise ValueError("a kernel needs contiguous tensors that have memory")
    interface = {"data": (address, False), "shape": tuple(tensor.shape), "typestr": f"={kind}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
