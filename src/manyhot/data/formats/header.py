"""Find the header of delimited text, and with it the separator."""

import csv
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from manyhot.data.selection import Selection

_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 30
_SEPARATING_COMMA = re.compile(rb"\D,|,\D|,\d+,")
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
        quoting = separator != "\t" or head.startswith(b'"')
        rows = [_cells(lines, number, separator, quoting)[0] for number in range(len(lines))]
        for width, count in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
            if (found := (count, _likelihood(separator, width, lines))) > most:
                first = next(n for n, x in enumerate(rows) if len(x) == width or _filled(x) > 1)
                start = sum(map(len, lines[:first]))
                best, most = Header([""] * width, separator, quoting, start), found
    return best or (Header([""], ",", True, 0) if head.strip() else None)


def _likelihood(separator: str, width: int, lines: list[bytes]) -> int:
    """Cells seldom hold tabs, often hold bars, and hold decimal commas between semicolons."""
    only_decimal_commas = not any(_SEPARATING_COMMA.search(line) for line in lines)
    if separator == "\t" or (separator == ";" and only_decimal_commas):
        return sys.maxsize - (separator == ";")
    return 1 if separator == "|" else width


def find_header(head: bytes, selection: Selection) -> Header | None:
    """The earliest line with most of the wanted names. Only titles and blank lines precede it."""
    lines = first_lines(head)
    candidates = [found for separator in _SEPARATORS for found in _candidates(lines, separator)]
    if not any(selection.matches(found.names) for found in candidates):
        return max(candidates, key=lambda found: _filled(found.names), default=None)
    return max(candidates, key=lambda found: (selection.matches(found.names), len(found.names)))


def _candidates(lines: list[bytes], separator: str) -> Iterator[Header]:
    """Lines that fill another number of cells than those before, as a header after a title does."""
    most, widths = 0, set()
    for number, line in enumerate(lines):
        # Quotes in tab-separated text are literal, unless its writer quoted the header too.
        quoting = separator != "\t" or line.startswith(b'"')
        names, used = _cells(lines, number, separator, quoting)
        if _filled(names) > most or (_filled(names) > 1 and len(names) not in widths):
            yield Header(names, separator, quoting, sum(map(len, lines[: number + used])))
        most = max(most, _filled(names))
        widths.add(len(names))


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
