"""What all text formats share: decoding, decimal marks, and errors that quote a record."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from manyhot.data.cells import excerpt
from manyhot.data.kernels import values
from manyhot.data.options import InputOptions
from manyhot.errors import InputError

BLOCK_BYTES = 2 << 20
MAX_RECORD_BYTES = 16 << 20
_DECIMAL_MARKS = {",": values.POINT_GROUPS, ".": values.COMMA_GROUPS}
_PROBED_BYTES = 1 << 18
_EITHER = re.compile(rb"[-+]?[1-9]\d{0,2}\.\d{3}")
_DECIMAL_POINT = re.compile(rb"(?!%b$)[-+]?\d+\.\d+" % _EITHER.pattern)
_DECIMAL_COMMA = re.compile(rb"[-+]?[\d.]+,\d+")


@dataclass(frozen=True)
class Text:
    """An open text file, as UTF-8. Its `head` holds a whole line, or all there is."""

    head: bytes
    blocks: Iterator[bytes]
    source: str
    options: InputOptions

    def number_style(self, separator: str) -> int:
        """How commas and points in its numbers are read."""
        if self.options.decimal:
            return _DECIMAL_MARKS[self.options.decimal]
        if separator != ";":
            return values.COMMA_UNKNOWN
        # Spreadsheets separate by semicolons just where the comma marks decimals. There a point
        # groups thousands, unless the file shows otherwise.
        probed = re.split(rb"[;\r\n]", self.head[:_PROBED_BYTES])[:-1]
        cells = {cell.strip(b' "') for cell in probed}
        if any(map(_DECIMAL_POINT.fullmatch, cells)):
            return values.COMMA_IS_DECIMAL
        if any(map(_DECIMAL_COMMA.fullmatch, cells)):
            return values.POINT_GROUPS
        if unclear := min(filter(_EITHER.fullmatch, cells), default=None):
            raise InputError(
                f"{self.source} holds {unclear.decode()!r}, whose point could mark decimals or "
                "thousands; pass --decimal . or --decimal ,"
            )
        return values.COMMA_IS_DECIMAL


def open_text(content: IO[bytes], source: str, options: InputOptions) -> Text:
    blocks = _utf8_blocks(content, source, options.encoding)
    head = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
    while b"\n" not in head and b"\r" not in head and (more := next(blocks, b"")):
        head += more
        if len(head) > MAX_RECORD_BYTES:
            raise too_long(source, 1, head)
    return Text(head, blocks, source, options)


def _utf8_blocks(content: IO[bytes], source: str, encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(iter(lambda: content.read(BLOCK_BYTES), b""), encoding):
            yield text.encode()
    except UnicodeError as error:
        raise InputError(
            f"{source} is not {encoding} text ({getattr(error, 'reason', error)}); "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None


def too_long(source: str, record: int, text: bytes) -> InputError:
    problem = f"an unclosed quote, or a record over the limit of {MAX_RECORD_BYTES >> 20} MiB"
    return record_fault(source, record, problem, text)


def record_fault(source: str, record: int, problem: str, text: bytes) -> InputError:
    line = text[:1000].splitlines()[0].decode(errors="replace")
    return InputError(f"{source}, record {record}: {problem}: {excerpt(line)}")
