"""Features from free text: its words, its pairs of words, and the whole of it."""

import functools
import math
import unicodedata

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.lists import NO_ROOM
from manyhot.data.kernels.tokens import Out, put
from manyhot.data.kernels.values import EMPTY_ID
from manyhot.data.kernels.words import byte_at
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu.hashing import GOLDEN, combine, mix

# In the table of letters: what parts words, what is passed over, and the flag of a letter that is
# a word by itself.
BREAK, SILENT, ALONE = 0, 1, 1 << 24
_TABLE_SIZE = 1 << 16
_APOSTROPHES = "'\u2019\u02bc"
_ACCENTS = range(0x300, 0x370)
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters are written without spaces.
_UNSPACED = (
    range(0x0E00, 0x0F00),
    range(0x1000, 0x10A0),
    range(0x1780, 0x1800),
    range(0x3040, 0x3100),
    range(0x3400, 0xA000),
    range(0xF900, 0xFB00),
)


@functools.cache
def letter_table() -> Array:
    """What each of the first 65,536 characters counts as. Later ones, such as emoji, are words."""
    table = np.array([*map(_letter, range(_TABLE_SIZE))], np.int32)
    for script in _UNSPACED:
        table[(script.start <= table) & (table < script.stop)] |= ALONE
    return table


def _letter(code: int) -> int:
    char = chr(code)
    category = unicodedata.category(char)
    if char in _APOSTROPHES or code in _ACCENTS or code in _VARIATION_SELECTORS or category == "Cf":
        return SILENT
    if category == "So":
        return code | ALONE
    # A character that is not assigned yet will most likely become a letter.
    if category[0] not in "LNM" and category != "Cn":
        return BREAK
    plain = unicodedata.normalize("NFKD", char).casefold()
    is_one_letter = all(ord(mark) in _ACCENTS for mark in plain[1:])
    return ord(plain[0] if is_one_letter else char.lower()[0])


@inline
def _next_letter(text: Array, position: int, letters: Array) -> tuple[int, int]:
    """The table's entry for the UTF-8 character at `position`, and where the next one starts."""
    code = byte_at(text, position)
    tail = (code >= 0xC0) + (code >= 0xE0) + (code >= 0xF0)
    if tail:
        code &= 0x3F >> tail
        for place in range(position + 1, position + 1 + tail):
            code = (code << 6) | (byte_at(text, place) & 0x3F)
    letter = np.int64(letters[code]) if code < len(letters) else code | ALONE
    return int(letter), position + 1 + tail


@kernel
def put_words(
    out: Out, at: int, room: int, field: int, text: Array, start: int, end: int, letters: Array
) -> int:
    """The whole text, and then each word, followed by the pair that it ends."""
    first = at
    at += 1
    whole = EMPTY_ID
    previous = word = np.uint64(0)
    is_alone = False
    while start < end or word:
        letter = BREAK
        if start < end:
            letter, start = _next_letter(text, start, letters)
        if letter == SILENT:
            continue
        if word and (letter == BREAK or letter & ALONE or is_alone):
            if at > room:
                return NO_ROOM
            word = mix(word)
            at = put(out, at, field, word, 1.0)
            if previous:
                at = put(out, at, field, combine(previous, word), 1.0)
            whole = combine(whole, word)
            previous, word = word, np.uint64(0)
        if letter != BREAK:
            word = (word + np.uint64(letter)) * GOLDEN
            is_alone = letter & ALONE != 0
    put(out, first, field, whole, 1.0)
    # A long text must not drown the other columns.
    for feature in range(first, at):
        out[2][feature] = 1 / math.sqrt(at - first)
    return at
