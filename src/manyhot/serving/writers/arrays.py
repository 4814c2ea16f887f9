"""Arrow arrays from buffers. `pa.array` and `pa.scalar` would load pandas, which takes 0.2 s."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyhot.arrays import Array
from manyhot.data.cells import LIST_SEPARATOR, Cells
from manyhot.kernels.compiler.jit import kernel

_SCALARS_KEPT = 1024


def number_array(numbers: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(numbers))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)


def bytes_array(texts: Sequence[bytes]) -> pa.Array:
    return binary_array(np.cumsum([0, *map(len, texts)]), b"".join(texts))


def cell_array(cells: Cells, name: str) -> pa.Array:
    """A column's text. The values of a list have bars between them."""
    starts, ends = cells.spans[:, cells.columns[name]].T
    offsets = np.concatenate([[0], np.cumsum(ends - starts)])
    content = np.empty(offsets[-1], np.uint8)
    _copy_cells(cells.text, starts.copy(), offsets, content)
    if (cells.forms or {}).get(name) == "list":
        content[content == ord(LIST_SEPARATOR)] = ord("|")
    return binary_array(offsets, content)


def joined(*pieces: pa.Array | bytes) -> pa.Array:
    """Each row's pieces, one after another."""
    given = [_scalar(x) if isinstance(x, bytes) else x for x in (*pieces, b"")]
    return pc.binary_join_element_wise(*given)


def content_of(lines: pa.Array) -> pa.Buffer:
    """All the bytes of a new binary array."""
    _, offsets, content = lines.buffers()
    return content[: np.frombuffer(offsets, np.int32)[len(lines)]]


def digits(numbers: pa.Array) -> pa.Array:
    """The shortest text that reads back as each number."""
    return numbers.cast(pa.string()).view(pa.binary())


@functools.lru_cache(_SCALARS_KEPT)
def _scalar(text: bytes) -> pa.Scalar:
    """An Arrow scalar, cached: making one holds the GIL as long as writing a whole block does."""
    return bytes_array([text])[0]


def binary_array(offsets: Array, content: Any) -> pa.Array:
    """Text i runs from `offsets[i]` to `offsets[i + 1]` in the `content`."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


@kernel
def _copy_cells(text: Array, starts: Array, offsets: Array, out: Array) -> None:
    for cell in range(len(starts)):
        for at in range(offsets[cell + 1] - offsets[cell]):
            out[offsets[cell] + at] = text[starts[cell] + at]
