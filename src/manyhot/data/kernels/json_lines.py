"""Sort the values of JSON objects, one on each line, into cells.

A plain value's cell points at it. Lists, maps and strings with escapes get a copy, which is spelled
as `spelling.python.cell_text` spells what they stand for.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.items import unescape
from manyhot.data.kernels.lines import UNKNOWN, column_of, copy, find
from manyhot.data.kernels.values import text_id
from manyhot.data.kernels.words import LIST_MARK, NO, YES, byte_at, load_word, store_word, word_at
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu.hashing import combine

# What the table of names may have in place of a column. The keys of a record are names too.
PASSED_OVER, RECORD, EMPTY_SO_FAR = range(UNKNOWN - 1, UNKNOWN - 4, -1)
# All but the first also stand in for a position, where a function fails.
FINE, NEW_KEYS, MALFORMED, TOO_NESTED, NO_RECORD = range(0, -5, -1)
LIST, MAP = 1, 2
MAX_DEPTH = 16

_LF, _CR, _SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON, _BAR, _PERCENT = b'\n\r "\\,:|%'
_SQUARE, _END_SQUARE, _CURLY, _END_CURLY = b"[]{}"
_ZERO, _NINE, _MINUS, _PLUS, _POINT, _E = b"09-+.e"
_NULL, _NAN, _TRUE, _FALSE, _INFINITY, _INF, _MINUS_INF = (
    np.uint64(int.from_bytes(word, "little"))
    for word in (b"null", b"NaN", b"true", b"false", b"Infinity", b"inf", b"-inf")
)
_HEX_DIGITS = np.frombuffer(b"0123456789ABCDEF", np.uint8)


@inline
def _past_spaces(text: Array, position: int, end: int) -> int:
    while position < end and byte_at(text, position) <= _SPACE:
        position += 1
    return position


@inline
def _is_in_number(byte: int) -> bool:
    is_mark = (byte == _MINUS) | (byte == _PLUS) | (byte == _POINT) | (byte | 32 == _E)
    return (_ZERO <= byte <= _NINE) | is_mark


@kernel
def _escaped_string(text: Array, start: int, end: int, scratch: int) -> tuple[int, int, int]:
    stop = find(text, start, end, _QUOTE, _BACKSLASH)
    while stop < end and byte_at(text, stop) == _BACKSLASH:
        stop = find(text, stop + 2, end, _QUOTE, _BACKSLASH)
    if stop >= end:
        return start, start, MALFORMED
    return scratch, scratch + unescape(text, start, stop, text[scratch:]), stop + 1


@inline
def _word(text: Array, start: int, scratch: int) -> tuple[int, int, int]:
    """NaN and Infinity are no JSON, but Python writes them."""
    if word_at(text, start, 4) == _NULL:
        return start, start, start + 4
    if word_at(text, start, 4) == _TRUE:
        return start, start + 4, start + 4
    if word_at(text, start, 5) == _FALSE:
        return start, start + 5, start + 5
    if word_at(text, start, 3) == _NAN:
        return start, start, start + 3
    is_negative = byte_at(text, start) == _MINUS
    if load_word(text, start + is_negative) != _INFINITY:
        return start, start, MALFORMED
    store_word(text, scratch, _MINUS_INF if is_negative else _INF)
    return scratch, scratch + 3 + is_negative, start + 8 + is_negative


@inline
def _single(text: Array, start: int, end: int, scratch: int) -> tuple[int, int, int]:
    """Where the text of a string, number or word starts and ends, and the position past it."""
    if byte_at(text, start) == _QUOTE:
        stop = find(text, start + 1, end, _QUOTE, _BACKSLASH)
        if byte_at(text, stop) == _QUOTE:
            return start + 1, stop, stop + 1
        return _escaped_string(text, start + 1, end, scratch)
    stop = start + (byte_at(text, start) == _MINUS)
    if not _ZERO <= byte_at(text, stop) <= _NINE:
        return _word(text, start, scratch)
    while _is_in_number(byte_at(text, stop)):
        stop += 1
    return start, stop, stop


@inline
def _key(text: Array, position: int, end: int, scratch: int) -> tuple[int, int, int]:
    """Where a key's text starts and ends, and where its value starts."""
    if byte_at(text, position) != _QUOTE:
        return position, position, MALFORMED
    start, stop, position = _single(text, position, end, scratch)
    if position < 0:
        return start, stop, MALFORMED
    position = _past_spaces(text, position, end)
    if byte_at(text, position) != _COLON:
        return start, stop, MALFORMED
    return start, stop, _past_spaces(text, position + 1, end)


@inline
def _next_entry(text: Array, position: int, end: int) -> int:
    """From the end of an object's value, to its next key or its closing bracket."""
    position = _past_spaces(text, position, end)
    if byte_at(text, position) == _COMMA:
        return _past_spaces(text, position + 1, end)
    return position if byte_at(text, position) == _END_CURLY else MALFORMED


@kernel
def _list(
    text: Array, position: int, end: int, to: int, scratch: int, is_read: bool
) -> tuple[int, int]:
    """Copy the values of a list and of the lists in it, or just pass over any list or object.

    Returns the position past it, and the end of the copy.
    """
    depth = values = 0
    while position < end:
        byte = byte_at(text, position)
        if byte == _CURLY and is_read:
            return TOO_NESTED, to
        if byte in (_SQUARE, _CURLY, _END_SQUARE, _END_CURLY):
            depth += 1 if byte in (_SQUARE, _CURLY) else -1
            if depth == 0:
                return position + 1, to
        elif byte > _SPACE and byte != _COMMA and byte != _COLON:
            start, stop, position = _single(text, position, end, scratch)
            if position < 0:
                break
            if is_read:
                text[to] = LIST_MARK
                to = copy(text, start, stop, to + (values > 0))
                values += 1
            continue
        position += 1
    return MALFORMED, to


@inline
def _copy_into_token(text: Array, start: int, end: int, to: int) -> int:
    for position in range(start, end):
        byte = byte_at(text, position)
        if byte <= _SPACE or byte in (_COLON, _BAR):
            text[to] = _PERCENT
            text[to + 1], text[to + 2] = _HEX_DIGITS[byte >> 4], _HEX_DIGITS[byte & 15]
            to += 3
        else:
            text[to] = byte
            to += 1
    return to


@kernel
def _map(text: Array, position: int, end: int, to: int, scratch: int) -> tuple[int, int]:
    """Copy an object as `name:value` tokens. Returns the position past it, and the copy's end."""
    first = to
    position = _past_spaces(text, position + 1, end)
    while position >= 0 and byte_at(text, position) != _END_CURLY:
        start, stop, position = _key(text, position, end, scratch)
        if position < 0:
            break
        if byte_at(text, position) in (_SQUARE, _CURLY):
            return TOO_NESTED, to
        text[to] = _SPACE
        colon = _copy_into_token(text, start, stop, to + (to > first))
        text[colon] = _COLON
        start, stop, position = _single(text, position, end, scratch)
        if position < 0:
            break
        if stop > start:
            to = _copy_into_token(text, start, stop, colon + 1)
        position = _next_entry(text, position, end)
    return (position + 1 if position >= 0 else MALFORMED), to


@inline
def _is_empty(text: Array, position: int, end: int) -> bool:
    if byte_at(text, position) == _CURLY:
        return byte_at(text, _past_spaces(text, position + 1, end)) == _END_CURLY
    return bool(word_at(text, position, 4) == _NULL or word_at(text, position, 3) == _NAN)


@inline
def _split_object(
    text: Array,
    position: int,
    end: int,
    names: Array,
    work: tuple[Array, Array],
    cells: Array,
    spare: int,
    scratch: int,
) -> tuple[int, int]:
    """Set one row's `cells`. Returns a status, and the end of the copies."""
    parents, forms = work
    if byte_at(text, position) != _CURLY:
        return MALFORMED, spare
    position = _past_spaces(text, position + 1, end)
    status, depth = FINE, 0
    while position >= 0:
        if byte_at(text, position) == _END_CURLY:
            if depth == 0:
                return (
                    status if _past_spaces(text, position + 1, end) == end else MALFORMED
                ), spare
            depth -= 1
            position = _next_entry(text, position + 1, end)
            continue
        start, stop, position = _key(text, position, end, scratch)
        if position < 0:
            break
        id_ = text_id(text, start, stop)
        if depth:
            id_ = combine(parents[depth - 1], id_)
        column, byte = column_of(id_, names), byte_at(text, position)
        if column == RECORD and byte == _CURLY:
            parents[depth] = id_
            depth += 1
            position = _past_spaces(text, position + 1, end)
            continue
        if column == RECORD and not _is_empty(text, position, end):
            return NO_RECORD, spare
        if column == UNKNOWN or (column == EMPTY_SO_FAR and not _is_empty(text, position, end)):
            status = NEW_KEYS
        start = spare
        if byte != _SQUARE and byte != _CURLY:
            left, right, position = _single(text, position, end, scratch)
            if left >= scratch and column >= 0:
                stop = spare = copy(text, left, right, spare)
            else:
                start, stop = left, right
        elif column < 0:
            position = _list(text, position, end, spare, scratch, NO)[0]
        else:
            forms[column] |= LIST if byte == _SQUARE else MAP
            if byte == _SQUARE:
                position, spare = _list(text, position, end, spare, scratch, YES)
            else:
                position, spare = _map(text, position, end, spare, scratch)
            stop = spare
        if position < 0:
            parents[MAX_DEPTH] = max(column, 0)
            break
        if column >= 0:
            cells[np.uint64(column), 0], cells[np.uint64(column), 1] = start, stop
        position = _next_entry(text, position, end)
    return position, spare


@kernel
def split_objects(
    text: Array,
    position: int,
    size: int,
    names: Array,
    record: int,
    stops_at_new_keys: bool,
    work: tuple[Array, Array],
    spans: Array,
    records: Array,
    spare: int,
    scratch: int,
) -> tuple[int, int, int, int, int, int]:
    """Fill `spans` and `records` from the whole lines in `text[position:size]`.

    A key that a line lacks has a span that ends at 0. Copies go to `spare` and on, which needs
    three times the lines' room, and `scratch` needs as much as they. `work` is room for the IDs
    of MAX_DEPTH parents and then the column of a fault, and each column's LIST and MAP bits.

    It stops after a line that is faulty or has new keys. Returns a status, the rows written,
    that line's start, where to go on, the next line's number, and the end of the copies.
    """
    row = 0
    while position < size and row < len(spans):
        start, end = position, find(text, position, size, _LF, _CR)
        position = end + 1 + (byte_at(text, end) == _CR and byte_at(text, end + 1) == _LF)
        record += 1
        first = _past_spaces(text, start, end)
        if first == end:
            continue
        cells = spans[row]
        for column in range(len(cells)):
            cells[column, 0] = cells[column, 1] = 0
        status, spare = _split_object(text, first, end, names, work, cells, spare, scratch)
        if status >= NEW_KEYS:
            records[row] = record - 1
            row += 1
        if status < NEW_KEYS or (status == NEW_KEYS and stops_at_new_keys):
            return status, row, start, position, record, spare
    return FINE, row, position, position, record, spare
