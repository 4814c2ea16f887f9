"""Tell lists, `name:value` tokens and free text from plain IDs, by how their cells look."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from manyhot.data.cells import LIST_SEPARATOR

# Hive parts a list's values by the second.
_SEPARATORS = "|\x02;,^\t "
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NUMBER_OR_NONE = re.compile(rf"{_NUMBER}|nan|", re.IGNORECASE)
_NAMED_VALUE = re.compile(rf"[^\s:|]+:{_NUMBER}")
_DECIMAL_VALUE = re.compile(r":-?\d*\.\d")
# Braces round a GUID or a JSON object make no list, and nor does an interval.
_BRACKETED = re.compile(r"\[.*\]|\{[^:]*\}|\([^]]*\)", re.DOTALL)
_PLAIN = re.compile(r"[\w./-]*", re.ASCII)
_CODE = re.compile(r"[\w-]*\d[\w-]*")
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|(?<!\w)[^\W\d_]\S*")
# Fewer different cells than this are learned well enough one by one.
MANY_CELLS = 20
# Cells of fewer words, on average, are names.
_WORDS_IN_FREE_TEXT = 1.5
# The start of a long cell shows its shape.
_MAX_PIECES, _MAX_CHARACTERS = 100, 1_000
# A mark in a smaller share of the cells is part of their text. Most lists may hold one value.
_LEAST_SHARE_WITH_SEPARATOR = 0.1
# A shape may have some exceptions, but lists of numbers have next to no words.
_NEARLY_ALL, _SHARE_OF_NUMBERS = 0.9, 0.99
# Cells that all have up to this many pieces are keys, such as US|CA.
_PARTS_OF_KEY = 2
# A part of a key keeps its place. In a list of three, a value comes back in another 2 times in 3.
_LEAST_SHARE_MOVED = 1 / 3


def are_plain(texts: Sequence[str]) -> bool:
    """Whether no cell has a mark that any other shape needs. Most columns of IDs end here."""
    return _PLAIN.fullmatch("".join(texts)) is not None


def list_separator(texts: Sequence[str]) -> str | None:
    """What parts the values of these different cells, if they are lists."""
    if are_bracketed(texts):
        return LIST_SEPARATOR
    for separator in _SEPARATORS:
        if sum(separator in text for text in texts) < _LEAST_SHARE_WITH_SEPARATOR * len(texts):
            continue
        if _are_lists([_pieces(text, separator) for text in texts], separator):
            return separator
    return None


def vector_separator(texts: Sequence[str]) -> str:
    """The same, for cells that are known to be vectors."""
    if not are_bracketed(texts):
        for separator in _SEPARATORS:
            if sum(separator in text for text in texts) > len(texts) / 2:
                return separator
    return LIST_SEPARATOR


def are_bracketed(texts: Sequence[str]) -> bool:
    bracketed = [text for text in texts if _BRACKETED.fullmatch(text)]
    has_list = any(text[0] == "[" or "," in text for text in bracketed)
    return has_list and len(bracketed) >= _NEARLY_ALL * len(texts)


def are_named_values(texts: Sequence[str]) -> bool:
    if not any(" " in text and ":" in text for text in texts):
        return False
    return all(_NAMED_VALUE.fullmatch(token) for text in texts for token in _pieces(text, " "))


def pair_separator(texts: Sequence[str]) -> str | None:
    """What parts `name:value` tokens in these cells, if that is not a space."""
    for separator in _SEPARATORS.strip():
        if any(separator in text for text in texts):
            pieces = (piece for text in texts for piece in _pieces(text, separator) if piece)
            return separator if all(map(_NAMED_VALUE.fullmatch, pieces)) else None
    return None


def have_decimal_values(texts: Sequence[str]) -> bool:
    """A whole number after a colon may as well be part of an ID, as in item:7."""
    return sum(_DECIMAL_VALUE.search(text) is not None for text in texts) > len(texts) / 2


def have_several_words(texts: Sequence[str]) -> bool:
    if all(text.isascii() and " " not in text for text in texts):
        return False
    words = sum(len(_WORD.findall(text, 0, _MAX_CHARACTERS)) for text in texts)
    return words >= _WORDS_IN_FREE_TEXT * len(texts)


def _pieces(text: str, separator: str) -> list[str]:
    pieces = text.split(None if separator == " " else separator, _MAX_PIECES)[:_MAX_PIECES]
    return [piece.strip() for piece in pieces]


def _are_lists(cells: Sequence[list[str]], separator: str) -> bool:
    """As opposed to keys of several parts, such as US|CA, and to prose and addresses."""
    pieces = [piece for cell in cells for piece in cell]
    length, count = Counter(map(len, cells)).most_common(1)[0]
    lengths_vary = count < _NEARLY_ALL * len(cells)
    is_long = length > _PARTS_OF_KEY
    if _matches(_NUMBER_OR_NONE, pieces) >= _SHARE_OF_NUMBERS * len(pieces):
        return is_long or lengths_vary or any("." in piece for piece in pieces)
    if separator not in "|\x02":
        if len(cells) < MANY_CELLS:
            return False
        if separator == " " and _matches(_CODE, pieces) < _NEARLY_ALL * len(pieces):
            return False
        if sum(" " in piece for piece in pieces) > len(pieces) / 2:
            return False
    return lengths_vary or (is_long and _change_places(cells))


def _matches(pattern: re.Pattern[str], pieces: Sequence[str]) -> int:
    return sum(pattern.fullmatch(piece) is not None for piece in pieces)


def _change_places(cells: Sequence[list[str]]) -> bool:
    """Whether the pieces that come again mostly do so in another place."""
    places = defaultdict(list)
    for cell in cells:
        for place, piece in enumerate(cell):
            places[piece].append(place)
    repeats = [place != found[0] for found in places.values() for place in found[1:]]
    return sum(repeats) >= _LEAST_SHARE_MOVED * len(repeats)
