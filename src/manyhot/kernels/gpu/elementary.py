"""Arithmetic that rounds as the CPU's does, and access to arrays of any stored type."""

import triton.language as tl

from manyhot.kernels.gpu.hashing import unsigned
from manyhot.kernels.gpu.jit import inline

_USUAL = tl.constexpr("")


@inline
def from_bits(bits: tl.tensor) -> tl.tensor:
    return unsigned(bits).to(tl.float64, bitcast=True)


@inline
def number(argument: tl.tensor, real: tl.constexpr) -> tl.tensor:
    """A float64 from its bits, or from a tensor of one number, which is first rounded to `real`."""
    if argument.dtype.is_ptr():
        value = tl.load(argument).to(real).to(tl.float64)
    else:
        value = from_bits(argument)
    return value


@inline
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divide exactly. In float32, Triton's `/` and `sqrt` are approximations."""
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@inline
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@inline
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """C's `pow`, by way of float64. libdevice has one, but the interpreter cannot call it."""
    x, y = base.to(tl.float64), exponent.to(tl.float64)
    size = tl.abs(x)
    result = tl.where((size == 1) & (y == y), 1.0, tl.exp(y * tl.log(size)))
    is_whole = tl.floor(y) == y
    is_odd = is_whole & (tl.floor(y * 0.5) != y * 0.5)
    result = tl.where(is_odd & (x.to(tl.int64, bitcast=True) < 0), result * -1.0, result)
    result = tl.where((x < 0) & (size != float("inf")) & ~is_whole, float("nan"), result)
    return tl.where((y == 0) | (x == 1), 1.0, result).to(base.dtype)


@inline
def read(pointer: tl.tensor, mask: tl.tensor, real: tl.constexpr) -> tl.tensor:
    """Load as `real`. bfloat16 goes by its bits, in `write` too: the interpreter misrounds it."""
    if pointer.dtype.element_ty == tl.bfloat16:
        bits = tl.load(pointer.to(tl.pointer_type(tl.uint16)), mask, 0)
        value = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif pointer.dtype.element_ty == tl.uint8:
        value = tl.load(pointer, mask, 0) != 0
    else:
        value = tl.load(pointer, mask, 0)
    return value.to(real)


@inline
def write(
    pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, eviction: tl.constexpr = _USUAL
) -> None:
    """Store in the array's type, where uint8 holds booleans. `eviction` is a cache's policy."""
    if pointer.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(value != value, 0x7FC0, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16)
        halves = pointer.to(tl.pointer_type(tl.uint16))
        tl.store(halves, rounded.to(tl.uint16), mask, eviction_policy=eviction)
    elif pointer.dtype.element_ty == tl.uint8:
        tl.store(pointer, (value != 0).to(tl.uint8), mask, eviction_policy=eviction)
    elif pointer.dtype.element_ty == tl.float64:
        tl.store(pointer, value, mask, eviction_policy=eviction)
    else:
        tl.store(pointer, value.to(tl.float32), mask, eviction_policy=eviction)
