"""A writer for each format: CSV and TSV, JSON Lines, Arrow IPC and Parquet."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import IO, Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from manyhot.errors import InputError
from manyhot.serving.writers.arrays import bytes_array, content_of, digits, joined

# A spreadsheet would run a cell that starts so, unless it is just a number.
_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_NUMBER = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
_TERMINAL_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]"
# Other separators too, since a spreadsheet may split on them and so expose a formula.
_NEEDS_QUOTES = '[",;\t\r\n]'
# Some readers of JSON take the last three for line breaks.
_NEEDS_ESCAPES = r'["\\\x00-\x1f\x{85}\x{2028}\x{2029}]'
# Readers of Parquet are slow on small groups of rows.
_BYTES_PER_GROUP = 1 << 24

_Lines = tuple[pa.Buffer, int]  # the lines, and how many of their cells were changed


class Writer(ABC):
    """Writes blocks of rows. It is a context, whose end completes the file.

    Attributes:
        changed_cells: how many it has had to write other than they are.
    """

    def __init__(self, file: IO[bytes], columns: pa.Schema) -> None:
        self._file = file
        self._columns = columns
        self.changed_cells = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:  # noqa: B027
        pass

    @abstractmethod
    def encode(self, arrays: Sequence[pa.Array]) -> Any:
        """A block for `write`, from an array for each column. Any thread may call it.

        Text comes as bytes.
        """

    @abstractmethod
    def write(self, block: Any) -> None: ...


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
    texts = _as_text(cells, name)
    if pc.match_substring_regex(texts, _NEEDS_ESCAPES).true_count:
        return bytes_array([json.dumps(text).encode() for text in texts.to_pylist()])
    return joined(b'"', cells, b'"')


class ArrowWriter(Writer):
    def __init__(self, file: IO[bytes], columns: pa.Schema) -> None:
        super().__init__(file, columns)
        self._writer = self._open()
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with contextlib.closing(self._writer):
            if error is None:
                self._flush()

    def encode(self, arrays: Sequence[pa.Array]) -> pa.RecordBatch:
        named = zip(arrays, self._columns.names, strict=True)
        typed = [_as_text(x, name) if x.type == pa.binary() else x for x, name in named]
        return pa.RecordBatch.from_arrays(typed, schema=self._columns)

    def write(self, block: pa.RecordBatch) -> None:
        self._waiting.append(block)
        self._waiting_bytes += block.nbytes
        if self._waiting_bytes >= _BYTES_PER_GROUP:
            self._flush()

    def _open(self) -> Any:
        return pa.ipc.new_file(self._file, self._columns)

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting = []
        self._waiting_bytes = 0


class ParquetWriter(ArrowWriter):
    def _open(self) -> Any:
        import pyarrow.parquet as pq  # Only this format pays for loading it.

        texts = [column.name for column in self._columns if column.type == pa.string()]
        return pq.ParquetWriter(self._file, self._columns, use_dictionary=texts)


def _as_text(cells: pa.Array, name: str) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        raise InputError(f"column {name!r} holds bytes that are not text; write CSV") from None
