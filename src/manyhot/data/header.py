"""Find the header of delimited text, and with it the separator."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from manyhot.data.selection import Selection

_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 30
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    quoting: bool
    end: int  # where the first row of data starts


def first_lines(head: bytes, count: int = _MAX_TITLE_LINES) -> list[bytes]:
    return [line[0] for line in itertools.islice(_LINE.finditer(head), count)]


def find_first_row(head: bytes) -> Header | None:
    """For text with no header: the names are blank, and `end` is where the rows start.

    The separator is the one that gives most lines one width. Lines before them are titles.
    """
    lines = first_lines(head)
    best, most = None, (0, 0)
    for separator in _SEPARATORS:
        quoting = separator != "\t"
        rows = [_cells(lines, number, separator, quoting)[0] for number in range(len(lines))]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if widths and (found := widths.most_common(1)[0][::-1]) > most:
            most = found
            first = next(n for n, row in enumerate(rows) if len(row) == most[1] or _filled(row) > 1)
            start = sum(map(len, lines[:first]))
            best = Header([""] * most[1], separator, quoting, start)
    return best or (Header([""], ",", True, 0) if head.strip() else None)


def find_header(head: bytes, selection: Selection) -> Header | None:
    """The earliest line with most of the wanted names. Only titles and blank lines precede it."""
    lines = first_lines(head)
    candidates = [found for separator in _SEPARATORS for found in _candidates(lines, separator)]
    if not any(selection.matches(found.names) for found in candidates):
        return max(candidates, key=lambda found: _filled(found.names), default=None)
    return max(candidates, key=lambda found: (selection.matches(found.names), len(found.names)))


def _candidates(lines: list[bytes], separator: str) -> Iterator[Header]:
    """Lines that fill more cells than all before them, as a header does after a title."""
    most = 0
    for number, line in enumerate(lines):
        # Quotes in tab-separated text are literal, unless its writer quoted the header too.
        quoting = separator != "\t" or line.startswith(b'"')
        names, used = _cells(lines, number, separator, quoting)
        if _filled(names) > most:
            most = _filled(names)
            yield Header(names, separator, quoting, sum(map(len, lines[: number + used])))


def _cells(lines: list[bytes], number: int, separator: str, quoting: bool) -> tuple[list[str], int]:
    """The record that starts on this line, and how many lines it takes."""
    if not quoting or b'"' not in lines[number]:
        return lines[number].decode().rstrip("\r\n").split(separator), 1
    texts = map(bytes.decode, lines[number:])
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 1


def _filled(names: list[str]) -> int:
    return sum(bool(name.strip()) for name in names)
