"""The one place that picks the operators' kernels for a device."""

import ctypes
import functools
import mmap
from collections import ChainMap
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.devices import cpu_threads, uses_triton
from manyhot.kernels.tensors import as_array, as_flat_array
from manyhot.ops.arguments import check_one_device

_Launcher = Callable[..., Any]

_HUGE_PAGE = 2**21


class Launchers(NamedTuple):
    """The functions that start one back end's kernels. The CPU's say what each computes.

    They take contiguous tensors whose values are checked, and write into outputs that their caller
    allocates. `run_loop` alone takes any strides, which its plan describes.
    """

    csr_softmax: Callable[..., None]
    csr_softmax_backward: Callable[..., None]
    entry_products: Callable[..., None]
    weighted_sums: Callable[..., None]
    pool: Callable[..., None]
    pool_backward: Callable[..., None]
    fun_hash: Callable[..., None]
    fun_hash_products: Callable[..., None]
    fun_hash_weight_gradient: Callable[..., None]
    transpose_pattern: Callable[..., None]
    has_repeats: Callable[..., bool]
    merge_repeats: Callable[..., int]
    run_loop: Callable[..., None]


def launchers_for(tensor: Tensor) -> Launchers:
    return _triton_launchers() if uses_triton(tensor.device) else _numba_launchers()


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
def _numba_launchers() -> Launchers:
    from manyhot.fusion.numba_loop import run_loop
    from manyhot.kernels.cpu import attention, fun_hash, grouping, pooling, softmax

    modules = attention, fun_hash, grouping, pooling, softmax
    return _launchers_in(modules, _on_arrays, _on_arrays(run_loop, as_flat_array))


@functools.cache
def _triton_launchers() -> Launchers:
    # Triton is slow to import, and a CPU build of torch comes without it.
    from manyhot.fusion.triton_loop import run_loop
    from manyhot.kernels.gpu import attention, fun_hash, grouping, pooling, softmax

    modules = attention, fun_hash, grouping, pooling, softmax
    return _launchers_in(modules, _on_one_device, run_loop)


def _launchers_in(
    modules: Sequence[ModuleType], wrap: Callable[[_Launcher], _Launcher], run_loop: _Launcher
) -> Launchers:
    """Both back ends give their functions the names that `Launchers` has."""
    functions = ChainMap(*map(vars, modules))
    wrapped = {name: wrap(functions[name]) for name in Launchers._fields if name != "run_loop"}
    return Launchers(**wrapped, run_loop=run_loop)


def _on_arrays(launcher: _Launcher, convert: Callable[[Tensor], Array] = as_array) -> _Launcher:
    """Give a launcher of Numba's its tensors as arrays, and torch's number of threads."""

    def launch(*arguments: Any) -> Any:
        converted = list(arguments)
        for place, x in enumerate(arguments):
            if isinstance(x, Tensor):
                if not x.is_cpu:
                    raise ValueError(f"tensors must be on one device, not on cpu and {x.device}")
                converted[place] = convert(x)
        return launcher(*converted, threads=cpu_threads())

    return launch


def _on_one_device(launcher: _Launcher) -> _Launcher:
    """Keep tensors that it cannot address from a launcher of Triton's."""

    def launch(*arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        check_one_device(*tensors)
        if not all(x.is_contiguous() and (x.data_ptr() or not x.numel()) for x in tensors):
            raise ValueError("a kernel needs contiguous tensors that have memory")
        return launcher(*arguments)

    return launch
