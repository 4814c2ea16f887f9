"""Between the types that arrays store and the two that kernels compute in.

Numba has no half types, so arrays of them come as integers: int16 holds float16, and uint16
holds bfloat16. uint8 holds booleans. float16 is converted by the processor where it can, and
elsewhere from its bits, since the JIT cannot link the library calls that LLVM would make.
"""

from typing import Any

from numba import types
from numba.core.registry import cpu_target

from manyhot.kernels.compiler.emitting import Value

_INFINITY = 0xFF << 23
_MAGNITUDE = 0x7FFFFFFF
# float32 has 13 more bits of fraction than float16, and an exponent biased by 112 more.
_REBIAS = 112 << 23


def widen(x: Value, stored: Any, real: Any) -> Value:
    """Elements of an array of `stored`, as the type `real`."""
    if stored == real:
        return x
    if stored == types.uint8:
        return x.compare("!=", 0).cast("uitofp", real.bitwidth, to_float=True)
    if stored == types.uint16:
        x = (x.cast("zext", 32) << 16).reinterpret()
    elif stored == types.int16 and _host_converts_float16():
        x = x.reinterpret().cast("fpext", 32, to_float=True)
    elif stored == types.int16:
        x = _from_float16(x.cast("zext", 32))
    return x.cast("fpext", 64, to_float=True) if real == types.float64 else x


def narrow(x: Value, real: Any, stored: Any) -> Value:
    """The reverse of `widen`, rounding to nearest with ties to even."""
    if stored == real:
        return x
    if stored == types.uint8:
        is_zero = x.compare("==", 0.0).cast("zext", 8)
        return is_zero.beside(1) - is_zero
    if real == types.float64:
        x = x.cast("fptrunc", 32, to_float=True)
    if stored == types.float32:
        return x
    if stored == types.int16 and _host_converts_float16():
        return x.cast("fptrunc", 16, to_float=True).reinterpret()
    convert = _to_bfloat16 if stored == types.uint16 else _to_float16
    return convert(x.reinterpret()).cast("trunc", 16)


def _host_converts_float16() -> bool:
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def _round_off(bits: Value, dropped: int) -> Value:
    below_half = (1 << (dropped - 1)) - 1
    return (bits + ((bits >> dropped) & 1) + below_half) >> dropped


def _to_bfloat16(bits: Value) -> Value:
    return _round_off(bits, 16).replace((bits & _MAGNITUDE).compare(">", _INFINITY), 0x7FC0)


def _from_float16(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = magnitude.cast("sitofp", 32, to_float=True) * 2.0**-24
    wide = normal.replace(magnitude.compare(">=", 0x7C00), normal | _INFINITY)
    wide = wide.replace(magnitude.compare("<", 0x400), subnormal.reinterpret())
    return (wide | ((bits >> 15) << 31)).reinterpret()


def _to_float16(bits: Value) -> Value:
    magnitude = bits & _MAGNITUDE
    size = magnitude.reinterpret()
    # Next to 0.5 a float32 moves in steps of 2**-24, as a subnormal float16 does.
    subnormal = (size + 0.5).reinterpret() - size.beside(0.5).reinterpret()
    half = _round_off(magnitude - _REBIAS, 13).replace(size.compare("<", 2.0**-14), subnormal)
    half = half.replace(size.compare(">=", 2.0**16), 0x7C00)
    half = half.replace(magnitude.compare(">", _INFINITY), 0x7E00)
    return half | ((bits >> 31) << 15)
