"""Read text eight bytes at a time. Text buffers end in PADDING spare bytes to allow it."""

from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline
from manyhot.kernels.compiler.simd import address, instruction

PADDING = 128
# ASCII's unit separator stands between the values of a list.
LIST_MARK = 0x1F
# Times this, a number stands in both halves of a word, which may hold a span's start and end.
BOTH_HALVES = np.uint64(1 << 32 | 1)
# Numba compiles a kernel once more for each literal that it is called with, but not for these.
YES, NO, ZERO = cast(bool, np.True_), cast(bool, np.False_), cast(int, np.int64(0))
_SPACE = 32
_EACH_BYTE = np.uint64(0x0101010101010101)
_ALL_BITS = np.uint64(2**64 - 1)


@instruction
def load_word(_: Any, text: Any, position: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address(context, builder, signature, values, ir.IntType(64)), align=1)

    return types.uint64(text, position), emit


@instruction
def store_word(_: Any, array: Any, position: Any, word: Any) -> Any:
    """Write eight bytes, from element `position` of an array of any type on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = address(context, builder, signature, values, ir.IntType(64))
        builder.store(values[2], pointer, align=1)

    return types.void(array, position, types.uint64), emit


@instruction
def float_bits(_: Any, x: Any) -> Any:
    """The 32 bits of `x` once it is rounded to float32."""

    def emit(_c: Any, builder: Any, _s: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(32)), ir.IntType(64))

    return types.int64(types.float32), emit


@inline
def byte_at(text: Array, position: int) -> int:
    # An unsigned index spares Numba's test for a negative one.
    return int(np.int64(text[np.uint64(position)]))


@inline
def word_at(text: Array, start: int, length: int) -> np.uint64:
    """The first `length` bytes from `start`, at most eight, padded with zeros."""
    return first_bytes(load_word(text, start), length)


@inline
def first_bytes(word: np.uint64, length: int) -> np.uint64:
    # Two shifts, because one by 64 is undefined.
    half = np.uint64(4 * min(length, 8))
    return word & ~(_ALL_BITS << half << half)


@inline
def holds_byte(word: np.uint64, byte: int) -> bool:
    difference = word ^ (_EACH_BYTE * np.uint64(byte))
    return bool((difference - _EACH_BYTE) & ~difference & (_EACH_BYTE << np.uint64(7)))


@inline
def cell_at(text: Array, spans: Array, row: int, column: int) -> tuple[int, int]:
    span = spans[np.uint64(row), np.uint64(column)]
    return trimmed(text, int(np.int64(span[0])), int(np.int64(span[1])))


@inline
def trimmed(text: Array, start: int, end: int) -> tuple[int, int]:
    while (byte_at(text, start) == _SPACE) & (start < end):
        start += 1
    while (byte_at(text, max(end - 1, 0)) == _SPACE) & (start < end):
        end -= 1
    return start, end
