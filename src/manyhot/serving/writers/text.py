"""CSV, TSV and JSON Lines."""

import json
from collections.abc import Sequence
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from manyhot.serving.writers.arrays import bytes_array, content_of, digits, joined
from manyhot.serving.writers.writer import Writer, as_text

# A spreadsheet would run a cell that starts so, unless it is just a number.
_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_NUMBER = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
_TERMINAL_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]"
# Other separators too, since a spreadsheet may split on them and so expose a formula.
_NEEDS_QUOTES = '[",;\t\r\n]'
# Some readers of JSON take the last three for line breaks.
_NEEDS_ESCAPES = r'["\\\x00-\x1f\x{85}\x{2028}\x{2029}]'

_Lines = tuple[pa.Buffer, int]  # the lines, and how many of their cells were changed


class DelimitedWriter(Writer):
    """Its text is safe to open in a spreadsheet or a terminal.

    The header waits for the first rows, so that a refused input prints nothing.
    """

    def __init__(self, file: IO[bytes], columns: pa.Schema, separator: bytes = b",") -> None:
        super().__init__(file, columns)
        self._separator = separator
        self._is_terminal = file.isatty()
        self._has_header = False

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self._write_header()

    def encode(self, arrays: Sequence[pa.Array]) -> _Lines:
        pieces: list[pa.Array | bytes] = []
        changed = 0
        for array in arrays:
            cells, count = self._escaped(array) if array.type == pa.binary() else (digits(array), 0)
            pieces += cells, self._separator
            changed += count
        pieces[-1] = b"\n"
        return content_of(joined(*pieces)), changed

    def write(self, block: _Lines) -> None:
        self._write_header()
        self._file.write(block[0])
        self.changed_cells += block[1]

    def _write_header(self) -> None:
        if not self._has_header:
            self._has_header = True
            self.write(self.encode([bytes_array([name.encode()]) for name in self._columns.names]))

    def _escaped(self, cells: pa.Array) -> tuple[pa.Array, int]:
        """The cells, and how many of them looked like formulas."""
        if self._is_terminal:
            cells = pc.replace_substring_regex(cells, _TERMINAL_CONTROL, "?")
        is_formula = pc.match_substring_regex(cells, _FORMULA)
        if is_formula.true_count:
            is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, _NUMBER))
            cells = pc.if_else(is_formula, joined(b"'", cells), cells)
        needs_quotes = pc.match_substring_regex(cells, _NEEDS_QUOTES)
        if needs_quotes.true_count:
            quoted = joined(b'"', pc.replace_substring(cells, '"', '""'), b'"')
            cells = pc.if_else(needs_quotes, quoted, cells)
        return cells, is_formula.true_count


class JsonLinesWriter(Writer):
    """An object for each row."""

    def encode(self, arrays: Sequence[pa.Array]) -> pa.Buffer:
        pieces: list[pa.Array | bytes] = []
        for name, array in zip(self._columns.names, arrays, strict=True):
            key = f"{',' if pieces else '{'}{json.dumps(name)}:"
            values = _strings(array, name) if array.type == pa.binary() else digits(array)
            pieces += key.encode(), values
        return content_of(joined(*pieces, b"}\n"))

    def write(self, block: pa.Buffer) -> None:
        self._file.write(block)


def _strings(cells: pa.Array, name: str) -> pa.Array:
    texts = as_text(cells, name)
    if pc.match_substring_regex(texts, _NEEDS_ESCAPES).true_count:
        return bytes_array([json.dumps(text).encode() for text in texts.to_pylist()])
    return joined(b'"', cells, b'"')
