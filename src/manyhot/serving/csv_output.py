"""Write predictions as CSV."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyhot.arrays import Array
from manyhot.data.cells import LIST_SEPARATOR, Cells

# A spreadsheet would run a cell that starts so, unless it is just a number.
_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_NUMBER = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
_TERMINAL_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]"


class PredictionWriter:
    def __init__(self, file: IO[bytes], keep: Sequence[str], heading: str) -> None:
        self._file = file
        self._keep = keep
        self._header: list[Any] | None = [pa.array([name.encode()]) for name in (*keep, heading)]

    def write(self, cells: Cells, predictions: Array) -> None:
        self.finish()
        kept = [self._escaped(_column(cells, name)) for name in self._keep]
        self._write_rows([*kept, pa.array(predictions).cast(pa.string()).cast(pa.binary())])

    def finish(self) -> None:
        """The header waits for the first rows, so that a refused input prints nothing."""
        if self._header is not None:
            self._write_rows([self._escaped(name) for name in self._header])
            self._header = None

    def _escaped(self, column: Any) -> Any:
        if self._file.isatty():
            column = pc.replace_substring_regex(column, _TERMINAL_CONTROL, "?")
        formula = pc.and_not(
            pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER)
        )
        column = pc.if_else(formula, pc.binary_join_element_wise(b"'", column, b""), column)
        quoted = pc.binary_join_element_wise(
            b'"', pc.replace_substring(column, '"', '""'), b'"', b""
        )
        # Other separators too, since a spreadsheet may split on them and so expose a formula.
        return pc.if_else(pc.match_substring_regex(column, '[",;\t\r\n]'), quoted, column)

    def _write_rows(self, columns: list[Any]) -> None:
        lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*columns, b","), b"\n", b"")
        self._file.write(
            pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), b"")[0].as_buffer()
        )


def _column(cells: Cells, name: str) -> Any:
    starts, ends = cells.spans[:, cells.columns[name]].T
    offsets = np.concatenate([[0], np.cumsum(ends - starts)]).astype(np.int32)
    content = cells.text[np.repeat(starts - offsets[:-1], ends - starts) + np.arange(offsets[-1])]
    if (cells.forms or {}).get(name) == "list":
        content[content == ord(LIST_SEPARATOR)] = ord("|")
    return pa.Array.from_buffers(
        pa.binary(), len(cells), [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    )
