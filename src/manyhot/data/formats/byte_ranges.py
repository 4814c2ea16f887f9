"""Find where a record starts in the middle of a file, so that ranks can read apart."""

import re
from typing import IO

from manyhot.data.kernels.records import NO_QUOTING

# A quoted cell is taken to show one of its two quotes within this many bytes.
_QUOTE_WINDOW = 1 << 16
_FIRST_READ = 1 << 12
_ODD_QUOTES = re.compile(rb'"(?<!"")(?:"")*+(?!")')


def next_record(file: IO[bytes], offset: int, quoted_after: int, most: int) -> int:
    """The start of a record soon after `offset`, or the file's end. It looks at `most` bytes.

    Nothing before `offset` is read, and a later offset never gives an earlier record.
    """
    file.seek(offset)
    has_quoting = quoted_after != NO_QUOTING
    text = file.read(_QUOTE_WINDOW if has_quoting else _FIRST_READ)
    outside = _outside_quotes(text, quoted_after) if has_quoting else 0
    rest_of_record = _rest_of_record(quoted_after)
    while not (found := rest_of_record.match(text, outside)) or found.end() == len(text):
        if len(text) > most or not (more := file.read(len(text))):
            return offset + len(text)
        text += more
    return offset + found.end()


def _outside_quotes(text: bytes, separator: int) -> int:
    """A place that no quotes enclose, judging by the first quote that cannot be of both kinds."""
    edges = bytes([separator]) + b"\r\n"
    padding = b"" if separator == ord(" ") else b" "
    # The text may start within a run of quotes or of spaces.
    first = len(text) - len(text.lstrip(b'" '))
    for quotes in _ODD_QUOTES.finditer(text, first):
        before = text[: quotes.start()].rstrip(padding)[-1:]
        after = text[quotes.end() :].lstrip(padding)[:1]
        if not after:
            break
        if before not in edges:
            return quotes.end()  # It closes a cell, or is a plain character.
        if after not in edges:
            return quotes.start()  # It opens one.
    return first


def _rest_of_record(quoted_after: int) -> re.Pattern[bytes]:
    """Up to and with its line end, from a place outside quotes. A quote right there opens."""
    line_end = rb"(?:\r\n?|\n)"
    if quoted_after == NO_QUOTING:
        return re.compile(rb"[^\r\n]*+" + line_end)
    opening = re.escape(bytes([quoted_after])) + rb' *+"'
    rest_of_cell = rb'(?:[^"]++|"")*+"'
    first_cell = rb'(?:"%b|(?!"))' % rest_of_cell
    others = rb"(?:%b%b|(?!%b)[^\r\n])*+" % (opening, rest_of_cell, opening)
    return re.compile(first_cell + others + line_end)
