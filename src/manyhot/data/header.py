"""Find the header of delimited text, and with it the separator."""

import csv
import itertools
import re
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


def find_header(head: bytes, selection: Selection) -> Header | None:
    """The earliest line with most of the wanted names. Only titles and blank lines precede it."""
    lines = [line[0] for line in itertools.islice(_LINE.finditer(head), _MAX_TITLE_LINES)]
    candidates = [found for separator in _SEPARATORS for found in _candidates(lines, separator)]
    if not any(selection.matches(found.names) for found in candidates):
        return max(candidates, key=lambda found: _filled(found.names), default=None)
    return max(candidates, key=lambda found: (selection.matches(found.names), len(found.names)))


def _candidates(lines: list[bytes], separator: str) -> Iterator[Header]:
    """Lines that fill more cells than all before them, as a header does after a title."""
    most = 0
    for number, line in enumerate(lines):
        text = line.decode().rstrip("\r\n")
        # Quotes in tab-separated text are literal, unless its writer quoted the header too.
        quoting = separator != "\t" or text.startswith('"')
        names, used = text.split(separator), 1
        if quoting and '"' in text:
            reader = csv.reader(
                map(bytes.decode, lines[number:]), delimiter=separator, skipinitialspace=True
            )
            try:
                names, used = next(reader), reader.line_num
            except csv.Error:
                continue
        if _filled(names) > most:
            most = _filled(names)
            yield Header(names, separator, quoting, sum(map(len, lines[: number + used])))


def _filled(names: list[str]) -> int:
    return sum(bool(name.strip()) for name in names)
