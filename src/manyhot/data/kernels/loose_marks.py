"""Find the cells that `features.composing` spells otherwise, by their bytes in UTF-8."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.words import byte_at, cell_at
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bitmask, load

_LANES = 32
_ACCENTS = 0xCC8000, 0xCDAFFF
_HANGUL_VOWELS_AND_ENDS = 0xE185A1, 0xE18782
_KANA_VOICING = 0xE38299, 0xE3829A
_WIDE_SIGNS_AND_DIGITS = 0xEFBC8B, 0xEFBC99
_LEAST_FIRST_BYTE = np.uint8(_ACCENTS[0] >> 16)


@inline
def _is_mark(text: Array, at: int) -> bool:
    code = byte_at(text, at) << 16 | byte_at(text, at + 1) << 8 | byte_at(text, at + 2)
    found = False
    for first, last in (_ACCENTS, _HANGUL_VOWELS_AND_ENDS, _KANA_VOICING, _WIDE_SIGNS_AND_DIGITS):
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
