"""Read CSV, TSV and their kin."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.cells import BadRow, Cells, excerpt, text_ids
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.decimal_marks import DecimalMarks
from manyhot.data.formats.header import Header, read_header
from manyhot.data.formats.text import Records, Text
from manyhot.data.kernels import records as kernels
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import Layout
from manyhot.errors import InputError

# The text itself, and copies of its quoted cells, which a record that is split again makes twice.
_ROOM = 3
_NUMBER = re.compile(rb" *[-+]?[\d.]+ *")
# Where no numbers tell, a quoted cell of this many lines, each as wide as a row, is no accident.
_LEAST_LINES_WITHOUT_NUMBERS = 5


def read_delimited(file: Text, reading: Reading) -> Iterator[Chunk]:
    splitter = _DelimitedSplitter(file, reading)
    header = splitter.header
    quoted_after = header.separator.encode()[-1] if header.quoting else kernels.NO_QUOTING
    first = 2 if header.is_written else 1
    for records in file.records(
        start=header.end, first=first, quoted_after=quoted_after, room=_ROOM
    ):
        yield Chunk(partial(splitter.split, records), file.is_dealt)


def _ids_of_header(header: Header) -> dict[int, Array]:
    """The IDs of each place's name in a repeated header. There are none if a row may equal it."""
    names = {place: name.strip() for place, name in enumerate(header.names) if name.strip()}
    if not header.is_written or len(names) < 2 or all(map(str.isdecimal, names.values())):
        return {}
    # Quotes after a byte-order mark stay in their cell.
    spellings = [x for name in names.values() for x in (name, f"\ufeff{name}", f'\ufeff"{name}"')]
    ids = text_ids(spellings)
    return dict(zip(names, ids.reshape(len(names), -1), strict=True))


class _DelimitedSplitter:
    """Splits one file's records into cells."""

    def __init__(self, file: Text, reading: Reading) -> None:
        selection, options = reading.selection, reading.options
        self.header = header = read_header(file.head, file.source, selection, options)
        names = tuple(header.names)
        layout = Layout("table", names, header.is_written, header.separator)
        try:
            self._columns = selection.locate(layout, file.source)
        except InputError as error:
            has_numbers = any(name.strip().isdigit() for name in names)
            if not header.is_written or selection.matches(names) or not has_numbers:
                raise
            raise InputError(f"{error}. If it has no header, pass --no-header") from None
        self._width = len(names)
        self._header_ids = _ids_of_header(header)
        self._separator = header.separator.encode()
        word = int.from_bytes(self._separator, "little")
        self._dialect = word, len(self._separator), header.quoting, selection.labelled
        self._marks = DecimalMarks(reading, header.separator, file.head, self._width)

    def split(self, records: Records) -> Iterator[Cells | BadRow]:
        records.check_encoding()
        plain = self._split_plain(records)
        for piece in self._split_any(records) if plain is None else [plain]:
            if isinstance(piece, BadRow):
                yield piece
            elif len(cells := self._without_headers(piece)):
                style = self._marks.style(cells)
                yield replace(cells, number_style=style, is_ascii=records.is_ascii)

    def _without_headers(self, cells: Cells) -> Cells:
        """Files that were joined, as by `cat`, repeat their header."""
        headers = cells
        for place, spellings in self._header_ids.items():
            ids = replace(headers, columns={"": place}).ids("")
            is_name = (ids == spellings[:, None]).any(0)
            if not is_name.any():
                return cells
            headers = headers.take(is_name)
        return cells.take(~np.isin(cells.records, headers.records)) if self._header_ids else cells

    def _split_plain(self, records: Records) -> Cells | None:
        """The quick way, for what most logs are: whole rows without quotes."""
        rows, width = records.count, self._width
        if records.has_quotes or len(self._separator) > 1 or rows * width > records.size:
            return None
        edges = recycled((2 * rows * width + kernels.SPARE_EDGES,), np.int32)
        if not kernels.split_plain(
            records.text, records.size, self._separator[0], rows, width, edges
        ):
            return None
        spans = edges[: -kernels.SPARE_EDGES].reshape(rows, width, 2)
        numbers = np.arange(records.first, records.first + rows)
        return Cells(records.text, spans, self._columns, numbers, records.source, COMMA_UNKNOWN)

    def _split_any(self, records: Records) -> Iterator[Cells | BadRow]:
        text, size = records.text, records.size
        numbers = np.empty(min(records.count, size // self._width) + 1, np.int64)
        spans = recycled((len(numbers), self._width, 2), np.int32)
        end, record, spare = 0, records.first, size + PADDING
        given = filled = 0
        while end < size:
            status, rows, spare, start, end, record, width = kernels.split_records(
                text, end, size, spare, self._dialect, record, spans[filled:], numbers[filled:]
            )
            filled += rows
            fault = self._fault(records, status, start, end, record, width)
            if status != kernels.FINE and fault is None:
                numbers[filled] = record
                filled += 1
            if filled > given and (fault or end >= size):
                found = spans[given:filled], self._columns, numbers[given:filled]
                yield Cells(text, *found, records.source, COMMA_UNKNOWN)
                given = filled
            if fault:
                yield fault
            record += 1

    def _fault(
        self, records: Records, status: int, start: int, end: int, record: int, width: int
    ) -> BadRow | None:
        if status == kernels.FINE:
            return None
        lines = records.text[start:end].tobytes().splitlines()
        if status == kernels.WRONG_WIDTH:
            model_row = "header" if self.header.is_written else "first row"
            problem = f"{width} cells where the {model_row} has {self._width}"
            if not self.header.quoting and self._separator + b'"' in self._separator + lines[0]:
                problem += "; with this separator, quotes enclose cells only if the header has them"
        elif status == kernels.TEXT_AFTER_QUOTE:
            problem = "an unclosed quote, or text after a closing one"
        elif self._are_rows(lines):
            problem = "stray quotes join rows"
        else:
            return None
        if len(lines) > 1:
            last = f"line {record + len(lines) - 1}, {excerpt(lines[-1].decode())}"
            problem += f"; the quotes reach to {last}, from line {record}"
        return records.bad_row(record, problem, start, len(lines))

    def _are_rows(self, lines: list[bytes]) -> bool:
        """Whether lines each have a row's width, and their numbers in the same columns."""
        rows = [line.split(self._separator) for line in lines if line]
        if any(len(row) != self._width for row in rows):
            return False
        numeric = (all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))
        return len(rows) >= _LEAST_LINES_WITHOUT_NUMBERS or (len(rows) > 1 and any(numeric))
