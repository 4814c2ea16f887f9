"""Split a cell into its values, as people, pandas, NumPy, Spark, JSON and Postgres write lists."""

from manyhot.arrays import Array
from manyhot.data.kernels.lines import find
from manyhot.data.kernels.words import LIST_MARK, PADDING, byte_at, trimmed
from manyhot.kernels.compiler.jit import inline, kernel

# A list is `a|b` with the column's own separator, or `[a, b]`, or `[1 2]`.
PLAIN, COMMAS, SPACES = range(3)

_SPACE, _COMMA, _POINT, _BACKSLASH, _SINGLE_QUOTE, _DOUBLE_QUOTE, _UNDERSCORE = b" ,.\\'\"_"
_SQUARE, _END_SQUARE, _CURLY, _END_CURLY, _ROUND, _END_ROUND = b"[]{}()"
_ZERO, _NINE, _MINUS, _PLUS, _A, _E, _F, _I, _N, _P, _R, _T, _U, _Z = b"09-+aefinprtuz"
_NEWLINE, _RETURN, _TAB, _FORM_FEED, _BACKSPACE, _B = b"\n\r\t\f\bb"
_LOWER_CASE = 0x20
_ESCAPE_LENGTH = len("\\u00e9")
_HIGH_SURROGATES, _LOW_SURROGATES, _PAST_SURROGATES = 0xD800, 0xDC00, 0xE000
_REPLACEMENT = tuple(b"fffd")


@inline
def _is_quote(byte: int) -> bool:
    return (byte == _SINGLE_QUOTE) | (byte == _DOUBLE_QUOTE)


@inline
def _is_blank(byte: int) -> bool:
    """The brackets of inner lists count as blank, so a matrix is read row after row."""
    return (byte <= _SPACE) | (byte == _SQUARE) | (byte == _END_SQUARE)


@inline
def _is_in_number(byte: int) -> bool:
    """With the letters of exponents, `nan` and `inf`."""
    is_letter = (byte == _E) | (byte == _N) | (byte == _A) | (byte == _I) | (byte == _F)
    is_mark = (byte == _MINUS) | (byte == _PLUS) | (byte == _POINT)
    return (_ZERO <= byte <= _NINE) | is_letter | is_mark


@inline
def _is_in_name(byte: int) -> bool:
    is_mark = (byte == _POINT) | (byte == _UNDERSCORE)
    return (_A <= byte | _LOWER_CASE <= _Z) | (_ZERO <= byte <= _NINE) | is_mark


@inline
def _past_blanks(text: Array, position: int, end: int) -> int:
    while position < end and _is_blank(byte_at(text, position)):
        position += 1
    return position


@inline
def _has_brackets(text: Array, start: int, end: int, separator: int) -> bool:
    if end - start < 2:
        return False
    opening, second, closing = (
        byte_at(text, start),
        byte_at(text, start + 1),
        byte_at(text, end - 1),
    )
    if opening == _ROUND and closing == _END_ROUND:
        # Words in round brackets are likelier a remark than a tuple.
        if _A <= second | _LOWER_CASE <= _Z and _past_call(text, start + 1, end) == start + 1:
            return False
    elif not (
        (opening == _SQUARE and closing == _END_SQUARE)
        or (opening == _CURLY and closing == _END_CURLY)
    ):
        return False
    # In `[a]|[b]` the brackets belong to the values.
    for position in range(start + 1, end - 1):
        byte = byte_at(text, position)
        ends_value = byte == closing and byte_at(text, position + 1) == separator
        if byte == LIST_MARK or (ends_value and second != opening):
            return False
    return True


@kernel
def open_list(
    text: Array, start: int, end: int, separator: int, knows_brackets: bool
) -> tuple[int, int, int]:
    """The style of a trimmed cell's list, and where its values start and end."""
    if not knows_brackets or not _has_brackets(text, start, end, separator):
        return PLAIN, start, end
    end -= 1
    start = _past_blanks(text, start + 1, end)
    for position in range(start, end):
        byte = byte_at(text, position)
        if not (_is_blank(byte) or _is_in_number(byte)):
            return COMMAS, start, end
    return SPACES, start, end


@inline
def plain_item(text: Array, start: int, end: int, separator: int) -> tuple[int, int, int]:
    """Where the value at `start` starts and ends, and where the next one starts."""
    stop = max(find(text, start, end, separator, LIST_MARK), start)
    left, right = trimmed(text, start, stop)
    following = stop + 1
    while separator == _SPACE and following < end and byte_at(text, following) == _SPACE:
        following += 1
    return left, right, following


@inline
def _past_call(text: Array, start: int, end: int) -> int:
    """Python writes some values of a list like `np.int64(7)` and `UUID('a1')`."""
    position = start
    while position < end and _is_in_name(byte_at(text, position)):
        position += 1
    if not start < position < end or byte_at(text, position) != _ROUND:
        return start
    is_numpy = byte_at(text, start) == _N and byte_at(text, start + 1) == _P
    return position + 1 if is_numpy or _is_quote(byte_at(text, position + 1)) else start


@kernel
def next_item(
    text: Array, start: int, end: int, style: int, separator: int
) -> tuple[int, int, int, bool]:
    """`plain_item` for any style, and whether it is quoted. After the last comes end + 1."""
    if style == PLAIN:
        left, right, following = plain_item(text, start, end, separator)
        return left, right, following, False
    left = _past_call(text, start, end)
    is_call = left > start
    quote = byte_at(text, left)
    is_quoted = _is_quote(quote)
    if is_quoted:
        left += 1
        right = left
        while right < end and byte_at(text, right) != quote:
            right += 1 + (byte_at(text, right) == _BACKSLASH)
        right = min(right, end)
        following = right + 1
    else:
        right = left
        mark = _END_ROUND if is_call else _COMMA
        while right < end and byte_at(text, right) != mark:
            if style == SPACES and _is_blank(byte_at(text, right)):
                break
            right += 1
        following = right
        while right > left and _is_blank(byte_at(text, right - 1)):
            right -= 1
    following = _past_blanks(text, following + is_call, end)
    if following < end and byte_at(text, following) == _COMMA:
        following = _past_blanks(text, following + 1, end)
    return left, right, following if following < end else end + 1, is_quoted


@inline
def _hexadecimal(text: Array, start: int) -> int:
    value = 0
    for position in range(start, start + 4):
        byte = byte_at(text, position)
        value = 16 * value + (byte & 0xF) + 9 * (byte > _NINE)
    return value


@inline
def _write_utf8(code: int, out: Array, at: int) -> int:
    tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    lead = (0xFF80 >> tail) & 0xFF if tail else 0
    out[at] = lead | (code >> (6 * tail))
    for place in range(1, tail + 1):
        out[at + place] = 0x80 | ((code >> (6 * (tail - place))) & 0x3F)
    return at + tail + 1


@inline
def _escaped_code(text: Array, start: int, end: int) -> int:
    """The number in an escape such as `\\u00e9`, or -1 if none stands here."""
    is_escape = byte_at(text, start) == _BACKSLASH and byte_at(text, start + 1) == _U
    return _hexadecimal(text, start + 2) if is_escape and start + _ESCAPE_LENGTH <= end else -1


@kernel
def replace_half_characters(text: Array, start: int, end: int) -> None:
    """Where a text was cut within an emoji, write the escape of U+FFFD over what is left."""
    position = find(text, start, end, _BACKSLASH, _BACKSLASH)
    while position < end:
        code = _escaped_code(text, position, end)
        if _HIGH_SURROGATES <= code < _PAST_SURROGATES:
            second = _escaped_code(text, position + _ESCAPE_LENGTH, end)
            if code < _LOW_SURROGATES <= second < _PAST_SURROGATES:
                position += _ESCAPE_LENGTH
            else:
                for place in range(len(_REPLACEMENT)):
                    text[position + 2 + place] = _REPLACEMENT[place]
        position = find(text, position + 2, end, _BACKSLASH, _BACKSLASH)


@kernel
def unescape(text: Array, start: int, end: int, out: Array) -> int:
    """Copy a quoted value without its escapes. Returns its length, or 0 if it does not fit."""
    if end - start > len(out) - PADDING:
        return 0
    length = 0
    while start < end:
        byte, escaped = byte_at(text, start), byte_at(text, start + 1)
        if byte == _BACKSLASH and escaped == _U and start + _ESCAPE_LENGTH <= end:
            code = _hexadecimal(text, start + 2)
            start += _ESCAPE_LENGTH
            if _HIGH_SURROGATES <= code < _LOW_SURROGATES and start + _ESCAPE_LENGTH <= end:
                low = _hexadecimal(text, start + 2)
                code = 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF)
                start += _ESCAPE_LENGTH
            length = _write_utf8(code, out, length)
            continue
        if byte == _BACKSLASH:
            byte = _NEWLINE if escaped == _N else _TAB if escaped == _T else escaped
            byte = _RETURN if escaped == _R else _FORM_FEED if escaped == _F else byte
            byte = _BACKSPACE if escaped == _B else byte
            start += 1
        out[length] = byte
        length += 1
        start += 1
    return length
