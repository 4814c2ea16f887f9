"""exp and log as polynomials, within about two units in the last place.

LLVM would call the C library once per lane, which is ten times slower.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from manyhot.kernels.compiler.emitting import Value
from manyhot.kernels.compiler.simd import instruction

# By a float's width: the bits of its fraction, and the bias of its exponent.
_FORMATS = {32: (23, 127), 64: (52, 1023)}
# The first part is short, so that its product with an exponent is exact.
_LN2_PARTS = {32: (0.693359375, -2.12194440e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}


def _unary(formula: Callable[[Value], Value]) -> Callable[..., Any]:
    def definition(_: Any, x: Any) -> Any:
        return x(x), lambda context, builder, _, values: formula(Value(builder, values[0])).llvm

    definition.__name__ = formula.__name__
    return instruction(definition)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.beside(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """The float m and the integer n in exp(x) = m * 2**n."""
    fraction_bits, _ = _FORMATS[x.width]
    # Adding this rounds to a whole number, which then stands in the low bits.
    rounder = x.beside(1.5 * 2.0**fraction_bits)
    shifted = x.multiply_add(1 / math.log(2), rounder)
    rest, whole = x, shifted - rounder
    for part in _LN2_PARTS[x.width]:
        rest = whole.multiply_add(-part, rest)
    taylor = [1 / math.factorial(n) for n in range(8 if x.width == 32 else 14)]
    return _polynomial(rest, taylor), shifted.reinterpret() - rounder.reinterpret()


def _power_of_two(exponent: Value) -> Value:
    fraction_bits, bias = _FORMATS[exponent.width]
    return ((exponent + bias) << fraction_bits).reinterpret()


@_unary
def exp(x: Value) -> Value:
    fraction_bits, bias = _FORMATS[x.width]
    lowest, highest = -(bias + fraction_bits + 1) * math.log(2), (bias + 2) * math.log(2)
    vanishes = x.compare("<", lowest)
    # Reaching zero by underflow would be slow on processors that trap subnormal numbers.
    mantissa, exponent = _exp_parts(
        x.replace(vanishes, 0.0).replace(x.compare(">", highest), highest)
    )
    # Two steps, because 2**n itself may be out of range when the result is not.
    half = exponent.signed_shift(1)
    return (mantissa * _power_of_two(half) * _power_of_two(exponent - half)).replace(vanishes, 0.0)


@_unary
def exp_nonpositive(x: Value) -> Value:
    """A cheaper exp for x <= 0, which gives zero in place of subnormal numbers."""
    _, bias = _FORMATS[x.width]
    mantissa, exponent = _exp_parts(x)
    vanishes = x.compare("<", (2 - bias) * math.log(2))
    return (mantissa * _power_of_two(exponent)).replace(vanishes, 0.0)


@_unary
def log(x: Value) -> Value:
    fraction_bits, bias = _FORMATS[x.width]
    subnormal = x.compare("<", 2.0 ** (1 - bias))
    bits = x.replace(subnormal, x * 2.0**fraction_bits).reinterpret()
    # x = m * 2**n with m between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.beside(math.sqrt(0.5)).reinterpret()).signed_shift(fraction_bits)
    excess = (bits - (exponent << fraction_bits)).reinterpret() - 1.0
    exponent = exponent.replace(subnormal, exponent - fraction_bits)
    whole = exponent.cast("sitofp", x.width, to_float=True)

    # With f = m - 1 and s = f / (f + 2): log(m) = 2 atanh(s) = f + s (2s²/3 + 2s⁴/5 + ... - f).
    ratio = excess / (excess + 2.0)
    square = ratio * ratio
    series = _polynomial(square, [2 / n for n in range(3, 11 if x.width == 32 else 23, 2)])
    result = ratio.multiply_add(square * series - excess, excess)
    for part in reversed(_LN2_PARTS[x.width]):
        result = whole.multiply_add(part, result)
    special = x.replace(x.compare("<", 0.0), math.nan).replace(x.compare("==", 0.0), -math.inf)
    return special.replace(x.compare(">", 0.0) & x.compare("<", math.inf), result)
