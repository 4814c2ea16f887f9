"""What all text formats share: their options, decoding, and errors that quote a record."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from manyhot.data.cells import excerpt
from manyhot.data.kernels import values as text_values
from manyhot.errors import InputError

FORMATS = ("table", "vw", "libsvm", "libffm", "slot")
BLOCK_BYTES = 2 << 20
MAX_RECORD_BYTES = 16 << 20
_DECIMAL_MARKS = {",": text_values.POINT_GROUPS, ".": text_values.COMMA_GROUPS}
_PROBED_BYTES = 1 << 18
_EITHER = re.compile(rb"[-+]?[1-9]\d{0,2}\.\d{3}")
_DECIMAL_POINT = re.compile(rb"(?!%b$)[-+]?\d+\.\d+" % _EITHER.pattern)
_DECIMAL_COMMA = re.compile(rb"[-+]?[\d.]+,\d+")


@dataclass(frozen=True)
class TextOptions:
    encoding: str = "utf-8"
    decimal: str | None = None
    format: str | None = None
    header: bool | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is not a text encoding") from None
        if self.decimal not in (None, *_DECIMAL_MARKS):
            raise InputError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        if self.format not in (None, *FORMATS):
            raise InputError(f"--format takes {', '.join(FORMATS)}, not {self.format!r}")
        if self.dates not in (None, "dmy", "mdy"):
            raise InputError(f"--dates takes dmy or mdy, not {self.dates!r}")

    def number_style(self, separator: str, head: bytes, source: str) -> int:
        if self.decimal:
            return _DECIMAL_MARKS[self.decimal]
        if separator != ";":
            return text_values.COMMA_UNKNOWN
        # Spreadsheets separate by semicolons just where the comma marks decimals. There a point
        # groups thousands, unless the file shows otherwise.
        cells = {cell.strip(b' "') for cell in re.split(rb"[;\r\n]", head[:_PROBED_BYTES])[:-1]}
        if any(map(_DECIMAL_POINT.fullmatch, cells)):
            return text_values.COMMA_IS_DECIMAL
        if any(map(_DECIMAL_COMMA.fullmatch, cells)):
            return text_values.POINT_GROUPS
        if unclear := min(filter(_EITHER.fullmatch, cells), default=None):
            raise InputError(
                f"{source} holds {unclear.decode()!r}, whose point could mark decimals or "
                "thousands; pass --decimal . or --decimal ,"
            )
        return text_values.COMMA_IS_DECIMAL


def open_text(content: IO[bytes], source: str, encoding: str) -> tuple[bytes, Iterator[bytes]]:
    """The head, which holds a whole line or all there is, and the blocks after it, as UTF-8."""
    blocks = _utf8_blocks(content, source, encoding)
    head = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
    while b"\n" not in head and b"\r" not in head and (more := next(blocks, b"")):
        head += more
        if len(head) > MAX_RECORD_BYTES:
            raise too_long(source, 1, head)
    return head, blocks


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
