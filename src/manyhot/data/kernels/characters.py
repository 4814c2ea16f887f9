"""Find and replace the characters that editors and keyboards put for others, in UTF-8."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.lines import find
from manyhot.data.kernels.values import text_id
from manyhot.data.kernels.words import PADDING, ZERO, byte_at, cell_at, holds_byte, trimmed, word_at
from manyhot.kernels.compiler.jit import inline, kernel, subroutine
from manyhot.kernels.compiler.simd import bitmask, load

_LANES = 32
# The loose marks, which `features.composing` spells otherwise, by their first three bytes.
_ACCENTS = 0xCC8000, 0xCDAFFF
_HANGUL_VOWELS_AND_ENDS = 0xE185A1, 0xE18782
_KANA_VOICING = 0xE38299, 0xE3829A
_WIDE_SIGNS_AND_DIGITS = 0xEFBC8B, 0xEFBC99
_MINUS_SIGN = 0xE28892, 0xE28892
_LOOSE_MARKS = _ACCENTS, _HANGUL_VOWELS_AND_ENDS, _KANA_VOICING, _WIDE_SIGNS_AND_DIGITS, _MINUS_SIGN
_LEAST_FIRST_BYTE = np.uint8(_ACCENTS[0] >> 16)

# What was typed, and what word processors, spreadsheets and web pages make of it.
_TYPESET = {
    "'": "\u2018\u2019\u201a",
    '"': "\u201c\u201d\u201e",
    "-": "\u2010\u2011\u2013\u2212",
    "--": "\u2014",
    "...": "\u2026",
    " ": "\u00a0\u202f",
}
PLAIN_PUNCTUATION = {ord(mark): typed for typed, marks in _TYPESET.items() for mark in marks}
# The bytes of each mark and their count, then the one byte that was typed and how often.
_REPLACEMENTS = np.array(
    [
        (int.from_bytes(mark.encode(), "little"), len(mark.encode()), ord(typed[0]), len(typed))
        for typed, marks in _TYPESET.items()
        for mark in marks
    ]
)
# Every mark starts with one of these, which differ in one bit.
_LONG_START, _SHORT_START = 0xE2, 0xC2
_BIT_BETWEEN_STARTS = np.uint64(0x2020202020202020)


@inline
def _is_mark(text: Array, at: int) -> bool:
    code = byte_at(text, at) << 16 | byte_at(text, at + 1) << 8 | byte_at(text, at + 2)
    found = False
    for first, last in _LOOSE_MARKS:
        found |= (first <= code) & (code <= last)
    return found


@kernel
def has_loose_mark(text: Array, start: int, end: int) -> bool:
    for base in range(start, end, _LANES):
        if bitmask(load(text, base, _LANES) >= _LEAST_FIRST_BYTE):
            for position in range(base, min(base + _LANES, end)):
                if _is_mark(text, position):
                    return True
    return False


@kernel
def find_loose_marks(text: Array, spans: Array, column: int, is_loose: Array) -> None:
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, column)
        is_loose[row] = has_loose_mark(text, start, end)


@inline
def may_be_typeset(word: np.uint64) -> bool:
    """Whether `plain_text` might change a cell of up to eight bytes."""
    return holds_byte(word | _BIT_BETWEEN_STARTS, _LONG_START)


@subroutine
def _copy_plainly(text: Array, start: int, end: int, out: Array) -> int:
    """Returns the length of the copy. It never gains on the text, so `out` may be that."""
    length = 0
    while start < end:
        byte, times, used = byte_at(text, start), 1, 1
        for row in range(len(_REPLACEMENTS) if byte in (_LONG_START, _SHORT_START) else 0):
            mark, size = _REPLACEMENTS[row, 0], _REPLACEMENTS[row, 1]
            if np.int64(word_at(text, start, min(size, end - start))) == mark:
                byte, times, used = _REPLACEMENTS[row, 2], _REPLACEMENTS[row, 3], size
        for place in range(length, length + times):
            out[place] = byte
        length += times
        start += used
    return length


@inline
def plain_text(text: Array, start: int, end: int, spare: Array) -> tuple[Array, int, int]:
    """A trimmed value with PLAIN_PUNCTUATION, in `spare`. One that would not fit stays as it is."""
    is_plain = find(text, start, end, _LONG_START, _SHORT_START) == end
    if is_plain or end - start > len(spare) - PADDING:
        return text, start, end
    start, end = trimmed(spare, ZERO, _copy_plainly(text, start, end, spare))
    return spare, start, end


@kernel
def read_plain_ids(text: Array, spans: Array, column: int, spare: Array, ids: Array) -> None:
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, column)
        value, start, end = plain_text(text, start, end, spare)
        ids[row] = text_id(value, start, end)
