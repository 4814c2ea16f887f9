"""Read CSV, TSV and their kin."""

import codecs
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from manyhot.data.cells import Cells, excerpt
from manyhot.data.header import find_header
from manyhot.data.selection import Selection
from manyhot.errors import InputError
from manyhot.kernels.cpu import text_records, text_values
from manyhot.kernels.cpu.text_words import PADDING

BLOCK_BYTES = 2 << 20
MAX_RECORD_BYTES = 16 << 20
_DECIMAL_MARKS = {",": text_values.POINT_GROUPS, ".": text_values.COMMA_GROUPS}


@dataclass(frozen=True)
class TextOptions:
    encoding: str = "utf-8"
    decimal: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is not a text encoding") from None
        if self.decimal not in (None, *_DECIMAL_MARKS):
            raise InputError(f"--decimal takes '.' or ',', not {self.decimal!r}")

    def number_style(self, separator: str) -> int:
        if self.decimal:
            return _DECIMAL_MARKS[self.decimal]
        # Spreadsheets separate by semicolons just where the comma marks decimals.
        return text_values.COMMA_IS_DECIMAL if separator == ";" else text_values.COMMA_UNKNOWN


def read_delimited(
    content: IO[bytes], source: str, selection: Selection, options: TextOptions, *, skip_empty: bool
) -> Iterator[Cells]:
    """`skip_empty` passes over rows of nothing but separators, as well as blank lines."""
    blocks = _utf8_blocks(content, source, options.encoding)
    pending = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
    while b"\n" not in pending and b"\r" not in pending and (more := next(blocks, b"")):
        pending += more
        if len(pending) > MAX_RECORD_BYTES:
            raise _too_long(source, 1, pending)
    header = find_header(pending, selection)
    if header is None:
        raise InputError(f"{source} is empty")
    columns = selection.locate(header.names, source)
    style = options.number_style(header.separator)
    width, record = len(header.names), 2

    first, pending = pending[header.end :], b""
    for block in itertools.chain([first], blocks, [None]):
        if block is None:
            if not pending:
                return
            block = b"\n"
        size = len(pending) + len(block)
        # The second half takes the copies of quoted cells.
        text = np.empty(2 * (size + PADDING), np.uint8)
        text[: len(pending)] = np.frombuffer(pending, np.uint8)
        text[len(pending) : size] = np.frombuffer(block, np.uint8)
        # A last CR waits for the next block, which may start with its LF.
        held = b"\r" if size and text[size - 1] == ord("\r") else b""
        size -= len(held)
        text[size] = ord("\n")

        records = np.empty(size // width + 1, np.int64)
        spans = np.empty((len(records), width, 2), np.int32)
        status, rows, used, record, found = text_records.split_records(
            text,
            size,
            size + PADDING,
            ord(header.separator),
            header.quoting,
            skip_empty,
            record,
            spans,
            records,
        )
        if rows:
            yield Cells(text, spans[:rows], columns, records[:rows], source, style)
        pending = text[used:size].tobytes() + held
        if status == text_records.WRONG_WIDTH:
            raise _fault(source, record, f"{found} cells where the header has {width}", pending)
        if status == text_records.TEXT_AFTER_QUOTE:
            raise _fault(source, record, "an unclosed quote, or text after a closing one", pending)
        if len(pending) > MAX_RECORD_BYTES:
            raise _too_long(source, record, pending)
    if pending:
        raise _fault(source, record, "an unclosed quote", pending)


def _utf8_blocks(content: IO[bytes], source: str, encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(iter(lambda: content.read(BLOCK_BYTES), b""), encoding):
            yield text.encode()
    except UnicodeError as error:
        raise InputError(
            f"{source} is not {encoding} text ({getattr(error, 'reason', error)}); "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None


def _too_long(source: str, record: int, text: bytes) -> InputError:
    problem = f"an unclosed quote, or a record over the limit of {MAX_RECORD_BYTES >> 20} MiB"
    return _fault(source, record, problem, text)


def _fault(source: str, record: int, problem: str, text: bytes) -> InputError:
    line = text[:1000].splitlines()[0].decode(errors="replace")
    return InputError(f"{source}, record {record}: {problem}: {excerpt(line)}")
