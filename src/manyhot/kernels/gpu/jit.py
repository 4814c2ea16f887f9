"""The one home of Triton's options and of its launches."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

# Of programs that loop over a list whose length only the device knows.
_PROGRAMS_PER_PROCESSOR = 64
# `_launch_directly` uses private parts of Triton, which are known to be alike in these versions.
_KNOWS_LAUNCHER = triton.__version__.startswith(("3.6.", "3.7."))
# By the id of a kernel, which lives as long as its module, and what it was compiled for.
_compiled: dict[tuple[Any, ...], Any] = {}


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """Compile on first launch, once for all values of the integers named in `varying`."""
    return lambda function: triton.jit(function, do_not_specialize=varying)


def inline(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels."""
    return triton.jit(function)


def run(body: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Launch on the device of the first tensor, which need not be the current one."""
    if not programs:
        return
    for first in arguments:
        if isinstance(first, Tensor):
            break
    if first.is_cuda and _KNOWS_LAUNCHER and first.get_device() == torch.cuda.current_device():
        _launch_directly(body, programs, first.get_device(), arguments, options)
        return
    with torch.cuda.device_of(first):  # type: ignore[no-untyped-call]
        body[(programs,)](*arguments, **options)


def _launch_directly(
    body: Any, programs: int, device: int, arguments: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Triton's own launch, less its hooks and its check of globals, which take most of its time."""
    bind = body.device_caches[device][-1]
    _, specialization, _ = bind(*arguments)
    key = id(body), device, *specialization, *options.items()
    compiled = _compiled.get(key)
    if compiled is None:
        _compiled[key] = body[(programs,)](*arguments, **options)
        return
    stream = driver.active.get_current_stream(device)
    handles = stream, compiled.function, compiled.packed_metadata
    compiled.run(programs, 1, 1, *handles, None, None, None, *arguments)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


@functools.cache
def most_programs(device: torch.device) -> int:
    """Enough programs to keep the device busy. The interpreter runs them in turn."""
    if device.type != "cuda":
        return 2
    processors: int = torch.cuda.get_device_properties(device).multi_processor_count
    return processors * _PROGRAMS_PER_PROCESSOR


@functools.cache
def constant(number: int) -> Any:
    """A width or a stride, to be compiled in.

    Of any other integer Triton knows only whether 16 divides it, and if not it loads one number
    at a time.
    """
    return tl.constexpr(number)


def bits_of(number: float) -> int:
    """What `elementary.from_bits` turns back into this float64."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


@inline
def own_items(size: tl.constexpr) -> tl.tensor:
    """This program's share, where each takes `size` neighbours."""
    return tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)


@inline
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) != 0


@inline
def tickets(counter: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """A number of its own for each flagged lane, at one atomic addition for the block."""
    ones = flags.to(tl.int32)
    first = tl.atomic_add(counter, tl.sum(ones, 0).to(tl.int64), sem="relaxed")
    return first + tl.cumsum(ones, 0) - 1
