"""Find the header of delimited text, and with it the separator."""

import csv
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from manyhot.data.features.rules import Rule
from manyhot.data.options import InputOptions
from manyhot.data.selection import Selection, folded
from manyhot.errors import InputError

_SEPARATORS = (",", "\t", ";", "|")
# MovieLens's and Hive's. A trained model's files have them only if its first one did.
_RARE_SEPARATORS = ("::", "\x01")
_MAX_TITLE_LINES = 30
# A longer last line with no line end is likelier cut off by the end of the head.
_LONG_LINE = 1 << 12
# First cells that all differ are R's names of rows. Two or three labels might all differ too.
_LEAST_NAMED_ROWS = 4
_SEPARATING_COMMA = re.compile(rb"\D,|,\D|,\d+,")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_QUOTED_QUOTE = re.compile(rb'"(?<![^\t\n]")[^"\t\n]*+(?:""[^"\t\n]*+)++"(?![^\t\r\n])')
_QUOTED_COMMA = re.compile(rb'"(?<![^\t\n]")[^"\t\n,]*+,[^"\t\n]*+"(?![^\t\r\n])')
# RecBole's atomic files put a type after each name.
_TYPED_NAME = re.compile(r"(.+):(?:token|float)(?:_seq)?")


@dataclass(frozen=True)
class Header:
    """The names of a file's columns, and how its rows are written.

    Attributes:
        quoting: whether quotes enclose cells.
        end: where the first row of data starts.
        is_written: whether the file has a line of names.
    """

    names: list[str]
    separator: str
    quoting: bool
    end: int
    is_written: bool = True


def first_lines(head: bytes, count: int = _MAX_TITLE_LINES) -> list[bytes]:
    return [line[0] for line in itertools.islice(_LINE.finditer(head), count)]


def read_header(head: bytes, source: str, selection: Selection, options: InputOptions) -> Header:
    """The file's own header, or else the names that the options or the model give its columns."""
    header = find_header(head, selection, options)
    is_written = _has_header(header, selection, options)
    if not is_written:
        header = _find_first_row(head, selection, options)
    if header is None:
        raise InputError(f"{source} is empty")
    if header.separator == "\t" and _shows_quoting(head, selection.rules):
        header = replace(header, quoting=True)
    width, given = len(header.names), options.column_names
    if is_written and _holds(header, given):
        return _with_unnamed_column(header, head, selection)
    if given and len(given) != width:
        raise InputError(
            f"--columns names {len(given)} columns, but {source} has {width}, "
            "and no header with those names"
        )
    return replace(header, names=given or list(selection.names_by_position(width, source)))


def find_header(head: bytes, selection: Selection, options: InputOptions) -> Header | None:
    """The earliest line with most of the wanted names. Only titles and blank lines precede it."""

    def matches(found: Header) -> int:
        return selection.matches(found.names) + bool(given and _holds(found, given))

    lines, given = first_lines(head), options.column_names
    separators = _separators(selection, options)
    candidates = [x for separator in separators for x in _candidates(lines, separator, selection)]
    if options.separator is None and not any(map(matches, candidates)):
        # Names and titles hold spaces too, so these come last, and need a row that fits.
        spaced = _candidates(lines, " ", selection)
        candidates += [x for x in spaced if _fits_next_row(x, head, separators)]
    if not any(map(matches, candidates)):
        return max(candidates, key=lambda found: _filled(found.names), default=None)
    return max(candidates, key=lambda found: (matches(found), len(found.names)))


def _separators(selection: Selection, options: InputOptions) -> Sequence[str]:
    if options.separator is not None:
        return [options.separator]
    if selection.layout is None:
        return [*_SEPARATORS, *_RARE_SEPARATORS]
    trained = selection.layout.separator
    # A space must stay the last resort of a file with a header.
    is_tried = trained and not (trained == " " and selection.layout.header)
    return [*dict.fromkeys([trained, *_SEPARATORS])] if trained and is_tried else _SEPARATORS


def _has_header(header: Header | None, selection: Selection, options: InputOptions) -> bool:
    """A label given as a number is a position, unless the header counts 0, 1, 2 as pandas does."""
    if options.header is not None:
        return options.header
    if header is None:
        return True
    if options.column_names:
        return _holds(header, options.column_names)
    if selection.layout is not None:
        has_words = not any(name.isdecimal() for name in selection.names)
        return selection.layout.header or (has_words and _holds(header, selection.names))
    if not selection.labels or not all(map(str.isdecimal, selection.labels)):
        return True
    names = [name.strip() for name in header.names if name.strip()]
    return len(names) > 2 and names == [str(place) for place in range(len(names))]


def _holds(header: Header, names: Sequence[str]) -> bool:
    return {*map(folded, names)} <= {*map(folded, header.names)}


def _find_first_row(head: bytes, selection: Selection, options: InputOptions) -> Header | None:
    """For text with no header: the names are blank, and `end` is where the rows start.

    The separator is the one that gives most lines one width. Lines before them are titles.
    """
    lines = first_lines(head)
    separators = [*_separators(selection, options)]
    if options.separator is None and selection.layout is None:
        separators.append(" ")
    trained = selection.layout.separator if selection.layout else None
    best, most = None, (0, False, 0)
    for separator in separators:
        quoting = _has_quoting(separator, head)
        rows = [_cells(lines, number, separator, quoting)[0] for number in range(len(lines))]
        for width, count in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
            if separator == " " != trained and 2 * most[0] > count:
                continue
            found = count, separator == trained, _likelihood(separator, width, lines)
            if found > most:
                first = next(n for n, x in enumerate(rows) if len(x) == width or _filled(x) > 1)
                start = sum(map(len, lines[:first]))
                best, most = Header([""] * width, separator, quoting, start, False), found
    if best is None and head.strip():
        return Header([""], options.separator or ",", True, 0, False)
    return best


def _likelihood(separator: str, width: int, lines: list[bytes]) -> int:
    """Cells seldom hold tabs, often hold bars, and hold decimal commas between semicolons."""
    only_decimal_commas = not any(_SEPARATING_COMMA.search(line) for line in lines)
    if separator in ("\t", "\x01") or (separator == ";" and only_decimal_commas):
        return sys.maxsize - (separator == ";")
    return 1 if separator == "|" else width


def _has_quoting(separator: str, first_line: bytes) -> bool:
    """Writers that choose a separator which no text holds quote nothing, or everything."""
    is_unusual = separator in ("\t", "\x01") or len(separator) > 1
    return not is_unusual or first_line.startswith(b'"')


def _shows_quoting(head: bytes, rules: Rule) -> bool:
    """Whether cells between tabs are quoted, as pandas does for a quote and Excel for a comma."""
    if b'"' not in head:
        return False
    if Rule.QUOTES_BETWEEN_TABS in rules and _QUOTED_QUOTE.search(head):
        return True
    # The head may end within a cell.
    outside, quoted = _QUOTED_COMMA.subn(b"", head.rpartition(b"\n")[0])
    return Rule.QUOTED_COMMAS in rules and quoted > 0 and not re.search(rb'[",]', outside)


def _candidates(lines: list[bytes], separator: str, selection: Selection) -> Iterator[Header]:
    """Lines that fill another number of cells than those before, as a header after a title does."""
    most, widths = 0, set()
    for number, line in enumerate(lines):
        quoting = _has_quoting(separator, line)
        names, used = _cells(lines, number, separator, quoting)
        filled = _filled(names)
        if filled > most or (filled > 1 and len(names) not in widths):
            end = sum(map(len, lines[: number + used]))
            yield Header(_without_types(names, selection), separator, quoting, end)
        most = max(most, filled)
        widths.add(len(names))


def _without_types(names: list[str], selection: Selection) -> list[str]:
    """The types stay if the columns are asked for with them."""
    typed = [found[1] for name in names if (found := _TYPED_NAME.fullmatch(name.strip()))]
    return typed if len(typed) == len(names) and not selection.matches(names) else names


def _rows_after(header: Header, head: bytes) -> list[list[str]]:
    """The first few records that are not blank."""
    lines = first_lines(head[header.end :], _MAX_TITLE_LINES + 1)
    if len(lines) > 1 and not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) > _LONG_LINE:
        lines.pop()
    rows, number = [], 0
    while number < min(len(lines), _MAX_TITLE_LINES // 2):
        cells, used = _cells(lines, number, header.separator, header.quoting)
        if _filled(cells):
            rows.append(cells)
        number += used
    return rows


def _fits_next_row(header: Header, head: bytes, others: Sequence[str]) -> bool:
    if len(header.names) < 2 or any(x in name for name in header.names for x in others):
        return False
    for row in _rows_after(header, head)[:1]:
        # A row with no other separator is at least meant to fit, and its width is then the fault.
        is_spaced = len(row) > 1 and not any(x in cell for cell in row for x in others)
        return is_spaced or len(row) - len(header.names) in (0, 1)
    return True


def _with_unnamed_column(header: Header, head: bytes, selection: Selection) -> Header:
    """Rows have one cell more than the header if they end in a separator, or R has named them."""
    rows = _rows_after(header, head)
    if not rows or any(len(row) != len(header.names) + 1 for row in rows):
        return header
    if not any(row[-1].strip() for row in rows):
        return replace(header, names=[*header.names, ""])
    trained_so = selection.layout is not None and selection.layout.names[0] == ""
    if len({row[0] for row in rows}) == len(rows) and (
        trained_so or len(rows) >= _LEAST_NAMED_ROWS
    ):
        return replace(header, names=["", *header.names])
    return header


def _cells(lines: list[bytes], number: int, separator: str, quoting: bool) -> tuple[list[str], int]:
    """The record that starts on this line, and how many lines it takes."""
    if not quoting or b'"' not in lines[number]:
        cells = lines[number].decode().rstrip("\r\n").split(separator)
        return [cell for cell in cells if cell or separator != " "], 1
    # Python's reader takes a separator of one character.
    stand_in = separator if len(separator) == 1 else "\x1e"
    texts = (line.decode().replace(separator, stand_in) for line in lines[number:])
    reader = csv.reader(texts, delimiter=stand_in, skipinitialspace=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 1


def _filled(names: list[str]) -> int:
    return sum(map(bool, map(str.strip, names)))
