"""Find the cells of delimited text, 64 bytes at a time."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.words import byte_at, trimmed
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bitmask, load, lowest_bit

FINE, WRONG_WIDTH, TEXT_AFTER_QUOTE = range(3)
_LF, _CR, _SPACE, _QUOTE = b'\n\r "'


@inline
def _marks(text: Array, base: int, separator: int, quote: int) -> np.uint64:
    window = load(text, base, 64)
    found = (window == separator) | (window == quote) | (window == _LF) | (window == _CR)
    return np.uint64(bitmask(found))


@inline
def _unquote(text: Array, position: int, size: int, spare: int) -> tuple[int, int]:
    """Copy a quoted cell to `spare`. Returns the position past the cell, and the copy's end."""
    while position < size:
        byte = byte_at(text, position)
        position += 1
        if byte == _QUOTE:
            if byte_at(text, position) != _QUOTE:
                break
            position += 1
        text[spare] = byte
        spare += 1
    while byte_at(text, position) == _SPACE:
        position += 1
    return position, spare


@inline
def _is_blank(text: Array, start: int, end: int, separator: int) -> bool:
    while start < end:
        byte = byte_at(text, start)
        if byte != separator and byte != _SPACE and byte != _QUOTE:
            return False
        start += 1
    return True


@kernel
def split_records(
    text: Array,
    size: int,
    spare: int,
    separator: int,
    quoting: bool,
    skip_empty: bool,
    record: int,
    spans: Array,
    records: Array,
) -> tuple[int, int, int, int, int]:
    """Write the start and end of each cell to `spans`, and each row's number to `records`.

    `text[size]` must be a line feed, and quoted cells are copied to `spare` and on. Returns a
    status, the rows written, and the position, number and width so far of the record at which
    it stopped, which is a faulty or unfinished one.
    """
    width = spans.shape[1]
    quote = _QUOTE if quoting else separator
    row = cell = start = record_start = base = 0
    marks = _marks(text, base, separator, quote)
    while True:
        while marks == 0:
            base += 64
            marks = _marks(text, base, separator, quote)
        position = end = base + lowest_bit(marks)
        marks &= marks - np.uint64(1)
        byte = byte_at(text, position)
        if byte == _QUOTE:
            if trimmed(text, start, position)[0] < position:
                continue  # Inside a cell a quote is a plain character, as in 5" disk.
            start = spare
            position, spare = _unquote(text, position + 1, size, spare)
            end, byte, base = spare, byte_at(text, position), position + 1
            marks = _marks(text, base, separator, quote)
            if position < size and byte != separator and byte != _LF and byte != _CR:
                return TEXT_AFTER_QUOTE, row, record_start, record, cell
        if position >= size:
            return FINE, row, record_start, record, cell
        if cell < width:
            spans[np.uint64(row), np.uint64(cell), 0] = start
            spans[np.uint64(row), np.uint64(cell), 1] = end
        cell += 1
        start = position + 1
        if byte == separator:
            continue

        if (skip_empty or cell != width) and _is_blank(text, record_start, position, separator):
            pass
        elif cell == width:
            records[row] = record
            row += 1
        else:
            return WRONG_WIDTH, row, record_start, record, cell
        if byte == _CR and start < size and byte_at(text, start) == _LF:
            start = base = start + 1
            marks = _marks(text, base, separator, quote)
        record_start, record, cell = start, record + 1, 0
