"""JSON Lines: an object for each row."""

import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from manyhot.serving.writers.arrays import bytes_array, content_of, digits, joined
from manyhot.serving.writers.writer import Writer, as_text

# Some readers take the last three for line breaks.
_NEEDS_ESCAPES = r'["\\\x00-\x1f\x{85}\x{2028}\x{2029}]'


class JsonLinesWriter(Writer):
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
