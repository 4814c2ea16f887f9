"""What the commas and points in a file's numbers show about their meaning."""

from manyhot.arrays import Array
from manyhot.data.kernels.words import byte_at
from manyhot.kernels.compiler.jit import inline, kernel

# As in 2.5, in 2,5, in 1.250, in 1.250.000 and in 1.250,5.
DECIMAL_POINT, DECIMAL_COMMA, EITHER, POINT_GROUPED, BOTH_MARKS = 1, 2, 4, 8, 16
_ZERO, _NINE, _POINT, _COMMA, _SPACE, _MINUS, _PLUS, _DOLLAR = b"09., -+$"
_GROUP = 3


@inline
def _is_trimming(byte: int) -> bool:
    """A space, a sign or part of a currency's symbol."""
    return byte in (_SPACE, _MINUS, _PLUS, _DOLLAR) or byte > 0x7F


@inline
def _shows(text: Array, start: int, end: int) -> int:
    while start < end and _is_trimming(byte_at(text, start)):
        start += 1
    while start < end and _is_trimming(byte_at(text, end - 1)):
        end -= 1
    points = commas = digits = mark = 0
    is_grouped = byte_at(text, start) != _ZERO
    for position in range(start, end):
        byte = byte_at(text, position)
        if _ZERO <= byte <= _NINE:
            digits += 1
            continue
        if (byte != _POINT and byte != _COMMA) or digits == 0:
            return 0
        is_grouped &= digits == _GROUP if mark else digits <= _GROUP
        points += byte == _POINT
        commas += byte == _COMMA
        mark, digits = byte, 0
    if mark == 0 or digits == 0:
        return 0
    if mark == _COMMA and commas == 1:
        return DECIMAL_COMMA | (BOTH_MARKS if points and is_grouped else 0)
    if mark == _COMMA:
        return 0
    if is_grouped and digits == _GROUP and commas == 0:
        return EITHER if points == 1 else POINT_GROUPED
    return DECIMAL_POINT if points == 1 else 0


@kernel
def show_marks(text: Array, spans: Array, shown: Array, first_either: Array) -> None:
    """Add each column's findings to `shown`, and note the first row in which it shows EITHER."""
    for row in range(len(spans)):
        for column in range(spans.shape[1]):
            found = _shows(text, spans[row, column, 0], spans[row, column, 1])
            if found & EITHER & ~shown[column]:
                first_either[column] = row
            shown[column] |= found
