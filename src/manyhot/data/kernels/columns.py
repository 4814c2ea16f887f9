"""Lay Arrow's columns out as cells of text.

Their buffers are passed by address, so that a block takes one call. The caller keeps them alive.
"""

from typing import Any

import numpy as np
from numba import types

from manyhot.arrays import Array
from manyhot.data.kernels.values import write_integer
from manyhot.data.kernels.words import BOTH_HALVES, ZERO, load_word, store_word
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import instruction, lowest_bit

# The values are int64, or offsets of text, or int32 codes for the entries of a dictionary.
INTEGERS, TEXTS, CODES = range(3)
# `present` has a bit for each row, or is 0. `first` is the place of the first row in that and in
# `values`. `offsets` and `text` are those of the column's own texts, or of its dictionary's
# `entries`. The last is working space.
COLUMN = np.dtype(
    [
        (x, "i8")
        for x in ("kind", "present", "first", "values", "offsets", "text", "entries", "shift")
    ]
)
_MOST_BYTES_OF_INTEGER = 8 + 20
_ZEROS = np.uint64(0x3030303030303030)
_LEAST_OF_NINE_DIGITS = np.uint64(10**8)
_HALF = np.uint64(32)
# The spans of these stay in the cache.
_ROWS_AT_ONCE = 256
_copy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.intp, types.intp))


@instruction
def _read(_: Any, address: Any, kind: Any) -> Any:
    """The number at an address. `kind` is a NumPy scalar type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = context.get_value_type(signature.return_type).as_pointer()
        return builder.load(builder.inttoptr(values[0], pointer), align=1)

    return kind.instance_type(types.int64, kind), emit


@inline
def _eight_digits(value: np.uint64) -> np.uint64:
    """A digit in each byte, the first one lowest. Halves split into quarters, then into bytes."""
    high = value * np.uint64(3_518_437_209) >> np.uint64(45)
    halves = high | (value - high * np.uint64(10_000)) << np.uint64(32)
    high = (halves * np.uint64(10_486) >> np.uint64(20)) & np.uint64(0x0000007F0000007F)
    quarters = high | (halves - high * np.uint64(100)) << np.uint64(16)
    high = (quarters * np.uint64(103) >> np.uint64(10)) & np.uint64(0x000F000F000F000F)
    return high | (quarters - high * np.uint64(10)) << np.uint64(8)


@inline
def _is_present(present: int, place: int) -> int:
    if present == 0:
        return 1
    return int(np.int64(_read(present + (place >> 3), np.uint8)) >> (place & 7) & 1)


@inline
def _copy_texts(column: Any, first: int, stop: int, text: Array, at: int) -> int:
    """Copy some of its texts, and note how far they have moved. Returns the end of the copy."""
    start = _read(column["offsets"] + 4 * first, np.int32)
    size = _read(column["offsets"] + 4 * stop, np.int32) - start
    _copy(text.ctypes.data + np.uintp(at), column["text"] + start, size)
    column["shift"] = at - start
    return int(at + size)


@inline
def _lay_integers(column: Any, rows: range, text: Array, at: int, spans: Array, number: int) -> int:
    """Each gets eight digits, on vectors, and its span leaves out the zeros that lead."""
    present, first, values = column["present"], column["first"], column["values"]
    slots = at - 8 * rows.start
    for row in rows:
        value = _read(values + 8 * (first + row), np.uint64)
        store_word(text, slots + 8 * row, _eight_digits(np.uint64(np.uint32(value))) + _ZEROS)
    at = slots + 8 * rows.stop
    for row in rows:
        value = _read(values + 8 * (first + row), np.int64)
        start, end = slots + 8 * row, slots + 8 * row + 8
        start += lowest_bit(load_word(text, start) ^ _ZEROS | np.uint64(1 << 56)) >> 3
        if np.uint64(value) >= _LEAST_OF_NINE_DIGITS:
            start = at
            at = end = write_integer(value, text, at)
        start += (end - start) & (_is_present(present, first + row) - 1)
        span = np.uint64(start) | np.uint64(end) << _HALF
        store_word(spans, 2 * (row * spans.shape[1] + number), span)
    return at


@inline
def _lay_texts(column: Any, rows: range, spans: Array, number: int) -> bool:
    """Two neighbouring offsets are one span. Returns whether all codes are of the dictionary."""
    present, first, values = column["present"], column["first"], column["values"]
    offsets, shift = column["offsets"], np.uint64(column["shift"]) * BOTH_HALVES
    is_coded, entries = column["kind"] == CODES, column["entries"]
    for row in rows:
        entry = first + row
        is_present = _is_present(present, entry)
        if is_coded:
            entry = np.int64(_read(values + 4 * entry, np.uint32)) * is_present
            if entry >= entries:
                return False
        span = _read(offsets + 4 * entry, np.uint64) + shift
        store_word(spans, 2 * (row * spans.shape[1] + number), span * np.uint64(is_present))
    return True


@kernel
def lay_out(columns: Array, text: Array, spans: Array) -> bool:
    """Fill `text` and `spans`. Returns False if a code is none of its dictionary's."""
    at = ZERO
    for column in columns:
        if column["kind"] == CODES:
            at = _copy_texts(column, ZERO, column["entries"], text, at)
    for start in range(0, len(spans), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(spans))
        for number in range(len(columns)):
            column = columns[number]
            if column["kind"] == INTEGERS:
                at = _lay_integers(column, range(start, stop), text, at, spans, number)
                continue
            if column["kind"] == TEXTS:
                at = _copy_texts(column, column["first"] + start, column["first"] + stop, text, at)
            if not _lay_texts(column, range(start, stop), spans, number):
                return False
    return True


@kernel
def write_most_bytes(columns: Array, rows: int, sizes: Array) -> None:
    """The most text that `lay_out` can make of each column."""
    for number in range(len(columns)):
        column = columns[number]
        if column["kind"] == INTEGERS:
            sizes[number] = rows * _MOST_BYTES_OF_INTEGER
            continue
        first = column["first"] if column["kind"] == TEXTS else 0
        stop = first + (rows if column["kind"] == TEXTS else column["entries"])
        start = _read(column["offsets"] + 4 * first, np.int32)
        sizes[number] = _read(column["offsets"] + 4 * stop, np.int32) - start
