"""Features from cells of `name:value` tokens, as Vowpal Wabbit and libsvm write them."""

import math

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.lines import find
from manyhot.data.kernels.values import DECIMAL, TEXT, bucket_id, parse_number, text_id
from manyhot.data.kernels.words import NO, byte_at, word_at
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bitmask, load, lowest_bit
from manyhot.kernels.cpu.hashing import combine

Out = tuple[Array, Array, Array]
# An unscaled amount, such as a salary, would swamp every other feature. Past this size a value
# is cut off, and its ranges are features too.
MAX_VALUE = 4.0
_SPACE, _COLON, _BAR, _MINUS, _PLUS = b" :|-+"
_NAN, _LOWER_CASE = np.uint64(int.from_bytes(b"nan", "little")), np.uint64(0x202020)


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


@inline
def _is_nan(text: Array, start: int, end: int) -> bool:
    start += byte_at(text, start) in (_MINUS, _PLUS)
    return bool(end - start == 3 and word_at(text, start, 3) | _LOWER_CASE == _NAN)


@inline
def _put_names(out: Out, at: int, field: int, text: Array, start: int, end: int) -> int:
    """The quick way, for tokens with no value and no bar."""
    for base in range(start, end + 1, 64):
        gaps = np.uint64(bitmask(load(text, base, 64) <= _SPACE))
        if end - base < 64:
            last = np.uint64(1) << np.uint64(end - base)
            gaps = gaps & (last - np.uint64(1)) | last
        while gaps:
            stop = base + lowest_bit(gaps)
            gaps &= gaps - np.uint64(1)
            if stop > start:
                at = put(out, at, field, text_id(text, start, stop), 1.0)
            start = stop + 1
    return at


@kernel
def put_tokens(
    out: Out, at: int, room: int, field: int, text: Array, start: int, end: int, is_like_vw: bool
) -> int:
    """Returns the new end of `out`, or -1 if that would pass `room`.

    `|name:scale` scales the tokens after it and keeps their IDs apart. The cell may start with
    just `:scale`. A value that is no number makes an ID with its name, and values with no
    name are told apart by their order.

    With `is_like_vw`, it also follows Vowpal Wabbit in this: spaces may follow a colon, NaN is 0,
    an ID that is made with a value takes no scale, and the order of nameless values starts over at
    each bar.
    """
    if at + end - start <= room and find(text, start, end, _COLON, _BAR) == end:
        return _put_names(out, at, field, text, start, end)
    salt, scale, colon, value_start, nameless = np.uint64(0), 1.0, -1, 0, 0
    heading = byte_at(text, start) == _COLON
    base = start
    marks = _marks(text, base)
    while start < end:
        while marks == 0 and base < end:
            base += 64
            marks = _marks(text, min(base, end))
        stop = min(base + lowest_bit(marks), end) if marks else end
        marks &= marks - np.uint64(1)
        byte = byte_at(text, stop) if stop < end else _BAR
        if byte == _COLON:
            if colon < 0:
                colon, value_start = stop, stop + 1
            continue
        if colon >= 0 and stop == value_start and byte != _BAR and (is_like_vw or heading):
            value_start += 1
            continue
        if at > room:
            return -1
        if stop > start:
            name_end = stop if colon < 0 else colon
            id_, value = text_id(text, start, name_end), scale
            if colon >= 0:
                kind, value = parse_number(text, value_start, stop, NO)
                if is_like_vw and kind == TEXT and _is_nan(text, value_start, stop):
                    kind, value = DECIMAL, 1.0 if heading else 0.0
                if colon == start and not heading and not (is_like_vw and kind == TEXT):
                    id_, nameless = combine(id_, nameless), nameless + 1
                if kind != TEXT:
                    value *= scale
                else:
                    value = 1.0 if is_like_vw else scale
                    if stop > value_start or not is_like_vw:
                        id_ = combine(id_, text_id(text, value_start, stop))
            if heading:
                salt, scale = id_ if name_end > start else np.uint64(0), value
            else:
                at = _put_value(out, at, field, combine(salt, id_) if salt else id_, value)
        start, colon, heading = stop + 1, -1, byte == _BAR
        if heading:
            salt, scale = np.uint64(0), 1.0
            nameless = 0 if is_like_vw else nameless
    return at
