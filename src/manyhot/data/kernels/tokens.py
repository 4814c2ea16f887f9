"""Features from cells of `name:value` tokens, as Vowpal Wabbit and libsvm write them."""

import math

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.values import TEXT, bucket_id, parse_number, text_id
from manyhot.data.kernels.words import NO, byte_at
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bitmask, load, lowest_bit
from manyhot.kernels.cpu.hashing import combine

Out = tuple[Array, Array, Array]
# An unscaled amount, such as a salary, would swamp every other feature. Past this size a value
# is cut off, and its ranges are features too.
MAX_VALUE = 4.0
_SPACE, _COLON, _BAR = b" :|"


@inline
def put(out: Out, at: int, field: int, id_: np.uint64, value: float) -> int:
    place = np.uint64(at)
    out[0][place], out[1][place], out[2][place] = field, id_, value
    return at + 1


@inline
def _marks(text: Array, base: int) -> np.uint64:
    window = load(text, base, 64)
    return np.uint64(bitmask((window <= _SPACE) | (window == _COLON) | (window == _BAR)))


@inline
def _put_value(out: Out, at: int, field: int, id_: np.uint64, value: float) -> int:
    if value == 0:
        return at
    if not math.isfinite(value):
        return put(out, at, field, combine(id_, 0), 1.0)
    at = put(out, at, field, id_, min(max(value, -MAX_VALUE), MAX_VALUE))
    if abs(value) > MAX_VALUE:
        at = put(out, at, field, combine(id_, bucket_id(value, 0)), 1.0)
        at = put(out, at, field, combine(id_, bucket_id(value, 2)), 1.0)
    return at


@kernel
def put_tokens(out: Out, at: int, room: int, field: int, text: Array, start: int, end: int) -> int:
    """Returns the new end of `out`, or -1 if that would pass `room`.

    `|name:scale` scales the tokens after it and keeps their IDs apart. The cell may start with
    just `:scale`. A value that is no number makes an ID with its name, and values with no
    name are told apart by their order.
    """
    salt, scale, colon, nameless = np.uint64(0), 1.0, -1, 0
    heading = byte_at(text, start) == _COLON
    base = start
    marks = _marks(text, base)
    while start < end:
        while marks == 0 and base < end:
            base += 64
            marks = _marks(text, min(base, end))
        stop = min(base + lowest_bit(marks), end) if marks else end
        marks &= marks - np.uint64(1)
        byte = byte_at(text, stop) if stop < end else _SPACE
        if byte == _COLON:
            colon = stop if colon < 0 else colon
            continue
        if at > room:
            return -1
        if stop > start:
            name_end = stop if colon < 0 else colon
            id_, value = text_id(text, start, name_end), 1.0
            if colon >= 0:
                if colon == start and not heading:
                    id_, nameless = combine(id_, nameless), nameless + 1
                kind, value = parse_number(text, colon + 1, stop, NO)
                if kind == TEXT:
                    id_, value = combine(id_, text_id(text, colon + 1, stop)), 1.0
            if heading:
                salt, scale = id_ if name_end > start else np.uint64(0), value
            elif colon < 0 and scale == 1 and salt == 0:
                at = put(out, at, field, id_, 1.0)
            else:
                at = _put_value(out, at, field, combine(salt, id_) if salt else id_, value * scale)
        start, colon, heading = stop + 1, -1, byte == _BAR
        if heading:
            salt, scale = np.uint64(0), 1.0
    return at
