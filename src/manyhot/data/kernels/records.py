"""Find the records of text, and the cells of delimited text, 64 bytes at a time."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.words import BOTH_HALVES, byte_at, store_word, trimmed, word_at
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bit_count, bitmask, highest_bit, load, lowest_bit

FINE, WRONG_WIDTH, TEXT_AFTER_QUOTE, LINES_LIKE_ROWS = range(4)
NO_QUOTING = -1
# `split_plain` writes this many numbers past the spans, at most.
SPARE_EDGES = 160
_LF, _CR, _SPACE, _QUOTE = b'\n\r "'
_ONE = np.uint64(1)
_MARKS_AT_ONCE = 8


@inline
def _bits_before(count: int) -> np.uint64:
    return ~np.uint64(0) if count >= 64 else (_ONE << np.uint64(count)) - _ONE


@inline
def _ends_line(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@inline
def _starts_cell(text: Array, position: int, separator: int) -> bool:
    while position > 0 and byte_at(text, position - 1) == _SPACE and separator != _SPACE:
        position -= 1
    before = byte_at(text, position - 1) if position else _LF
    return before == separator or _ends_line(before)


@kernel
def scan_records(text: Array, size: int, separator: int) -> tuple[int, int, bool, bool]:
    """Where the last whole record ends, how many there are, and whether quotes and only ASCII show.

    With NO_QUOTING for the separator, each line is a record.
    """
    end = count = 0
    closed_at = -2
    all_quotes = high_bytes = np.uint64(0)
    is_quoted = False
    for base in range(0, size, 64):
        window, inside = load(text, base, 64), _bits_before(size - base)
        lone_returns = (window == _CR) & (load(text, base + 1, 64) != _LF)
        ends = np.uint64(bitmask((window == _LF) | lone_returns)) & inside
        high_bytes |= np.uint64(bitmask(window > 0x7F))
        quotes = np.uint64(bitmask(window == _QUOTE)) & inside
        if separator == NO_QUOTING:
            quotes = np.uint64(0)
        all_quotes |= quotes
        enclosed = ~np.uint64(0) if is_quoted else np.uint64(0)
        while quotes:
            place = lowest_bit(quotes)
            quotes &= quotes - _ONE
            # A doubled quote closes the cell and opens it again.
            if (
                is_quoted
                or base + place == closed_at + 1
                or _starts_cell(text, base + place, separator)
            ):
                is_quoted = not is_quoted
                enclosed ^= ~np.uint64(0) << np.uint64(place)
                closed_at = base + place
        ends &= ~enclosed
        count += bit_count(ends)
        end = base + highest_bit(ends | _ONE) + 1 if ends else end
    return end, count, all_quotes != 0, high_bytes == 0


@inline
def _is_blank(text: Array, start: int, end: int, separator: int) -> bool:
    while start < end:
        byte = byte_at(text, start)
        if byte != separator and byte != _SPACE and byte != _QUOTE:
            return False
        start += 1
    return True


@kernel
def split_plain(
    text: Array, size: int, separator: int, rows: int, width: int, edges: Array
) -> bool:
    """Write the spans of records that hold no quote to `edges`, in one flat run.

    It takes no branch for each cell. Returns False if any record is blank, has another width or
    ends in a lone CR; `split_records` then says which.
    """
    cells = edges[0] = 0
    for base in range(0, size, 64):
        window = load(text, base, 64)
        marks = np.uint64(bitmask((window == separator) | (window == _LF)))
        marks &= _bits_before(size - base)
        found = bit_count(marks)
        # One word holds a cell's end and the next one's start.
        origin = np.uint64(base) * BOTH_HALVES + (_ONE << np.uint64(32))
        for group in range(cells, cells + found, _MARKS_AT_ONCE):
            for cell in range(_MARKS_AT_ONCE):
                place = np.uint64(lowest_bit(marks | _ONE << np.uint64(63)))
                store_word(edges, 2 * (group + cell) + 1, origin + place * BOTH_HALVES)
                marks &= marks - _ONE
        cells += found
        if cells > rows * width:
            return False
    if cells != rows * width:
        return False
    for row in range(rows):
        last = np.uint64(2 * (row + 1) * width - 1)
        start, end = edges[np.uint64(2 * row * width)], edges[last]
        if byte_at(text, end) != _LF:
            return False
        end -= byte_at(text, max(end - 1, 0)) == _CR
        edges[last] = end
        if _is_blank(text, start, end, separator):
            return False
    return True


@inline
def _marks(text: Array, base: int, separator: int, quote: int) -> np.uint64:
    window = load(text, base, 64)
    found = (window == separator) | (window == quote) | (window == _LF) | (window == _CR)
    return np.uint64(bitmask(found))


@inline
def _unquote(text: Array, position: int, size: int, spare: int) -> tuple[int, int, bool]:
    """Copy a quoted cell to `spare`.

    Returns the position past the cell, the copy's end, and whether it holds a line end.
    """
    has_lines = False
    while position < size:
        byte = byte_at(text, position)
        position += 1
        if byte == _QUOTE:
            if byte_at(text, position) != _QUOTE:
                break
            position += 1
        has_lines |= _ends_line(byte)
        text[np.uint64(spare)] = byte
        spare += 1
    return position, spare, has_lines


@inline
def _each_line_has(text: Array, start: int, end: int, separator: int, width: int) -> bool:
    """Whether the lines would be rows of this width if quotes were plain characters."""
    cells, line_start = 1, start
    for position in range(start, end + 1):
        byte = byte_at(text, position)
        cells += byte == separator
        if _ends_line(byte):
            if cells != width and position > line_start:
                return False
            cells, line_start = 1, position + 1
    return True


@kernel
def split_records(
    text: Array,
    start: int,
    size: int,
    spare: int,
    dialect: tuple[int, int, bool, bool],
    record: int,
    spans: Array,
    records: Array,
) -> tuple[int, int, int, int, int, int, int]:
    """Write the start and end of each cell to `spans`, and each row's number to `records`.

    `dialect` is the separator's bytes as a word, its length, whether quotes enclose cells, and
    whether a row of empty cells is skipped. Quoted cells are copied to `spare` and on.

    It stops after a faulty record, or at `size`. Returns a status, the rows written, the end of
    the copies, and that record's start, end, number and width. Its spans follow the rows'.
    """
    word, length, quoting, skip_empty = dialect
    separator, width = word & 0xFF, spans.shape[1]
    quote = _QUOTE if quoting else separator
    row = cell = 0
    status, has_lines, is_aligned = FINE, False, False
    record_start = base = start
    marks = _marks(text, base, separator, quote)
    while record_start < size and row < len(spans):
        while marks == 0:
            base += 64
            marks = _marks(text, base, separator, quote)
        position = end = base + lowest_bit(marks)
        marks &= marks - _ONE
        byte = byte_at(text, position)
        is_empty = start == end
        if byte == _QUOTE:
            if trimmed(text, start, position)[0] < position:
                continue  # Inside a cell a quote is a plain character, as in 5" disk.
            copy = spare
            position, spare, encloses_lines = _unquote(text, position + 1, size, spare)
            has_lines |= encloses_lines
            while byte_at(text, position) == _SPACE and separator != _SPACE:
                position += 1
            byte, base = byte_at(text, position), position + 1
            marks = _marks(text, base, separator, quote)
            ends_here = word_at(text, position, length) == word or _ends_line(byte)
            if not ends_here:
                status = TEXT_AFTER_QUOTE
                continue
            start, end, is_empty = copy, spare, False
        elif length > 1 and byte == separator:
            is_whole = position >= start and word_at(text, position, length) == word
            if not is_whole:
                continue
        if not (is_aligned and is_empty):
            if cell < width:
                spans[np.uint64(row), np.uint64(cell), 0] = start
                spans[np.uint64(row), np.uint64(cell), 1] = end
            cell += 1
        if byte == separator and position < size:
            start = position + length
            continue

        start = position + 1 + (byte == _CR and byte_at(text, position + 1) == _LF)
        if cell > width and separator == _SPACE and not is_aligned:
            # Runs of spaces line the columns up, so the record is split again.
            start, is_aligned = record_start, True
        else:
            if status == FINE and cell != width:
                status = WRONG_WIDTH
            is_suspect = status == FINE and has_lines
            if is_suspect and _each_line_has(text, record_start, position, separator, width):
                status = LINES_LIKE_ROWS
            if (skip_empty or cell != width) and _is_blank(text, record_start, position, separator):
                status = FINE
            elif status != FINE:
                return status, row, spare, record_start, start, record, cell
            else:
                records[row] = record
                row += 1
            record_start, record, has_lines, is_aligned = start, record + 1, False, False
        cell = 0
        if start != position + 1:
            base = start
            marks = _marks(text, base, separator, quote)
    return FINE, row, spare, record_start, size, record, 0
