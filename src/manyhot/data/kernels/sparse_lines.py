"""Sort the tokens of Vowpal Wabbit, libsvm, libffm and slot lines into cells, one per column.

A line is first listed as pieces, each of one column. A column with one piece points at it, and
one with several gets a joined copy. Pieces of unknown columns go to the last, with their names.
"""

from manyhot.arrays import Array
from manyhot.data.kernels.lines import column_of, copy, find
from manyhot.data.kernels.values import TEXT, parse_number, text_id
from manyhot.data.kernels.words import LIST_MARK, NO, byte_at, cell_at
from manyhot.kernels.compiler.jit import inline, kernel

# In the last, libsvm's lines may start with `label:weight`, as XGBoost's do.
VW, LIBSVM, LIBFFM, SLOT, WEIGHED_LIBSVM = range(5)
# The columns that a format has of its own. After the label, libsvm has the next three.
LABEL, WEIGHT, TAG = range(3)
FINE, MALFORMED, TOO_MANY_PIECES = range(3)
_QUERY, _PAIRS, _LIBSVM_WEIGHT = 1, 2, 3
_COLUMN, _NAME, _START, _END = range(4)
_LF, _CR, _TAB, _SPACE, _BAR, _COLON, _HASH, _APOSTROPHE, _ZERO, _Q = b"\n\r\t |:#'0q"


@inline
def _token(text: Array, position: int, end: int) -> tuple[int, int]:
    while position < end and byte_at(text, position) <= _SPACE:
        position += 1
    start = position
    while position < end and byte_at(text, position) > _SPACE:
        position += 1
    return start, position


@inline
def _is_index(text: Array, start: int, end: int) -> bool:
    for position in range(start, end):
        if not 0 <= byte_at(text, position) - _ZERO <= 9:
            return False
    return start < end


@inline
def _is_number(text: Array, start: int, end: int) -> bool:
    """NaN and infinity pass too. They become values of their own."""
    first = start + (byte_at(text, start) < _ZERO)
    letters = byte_at(text, first) << 16 | byte_at(text, first + 1) << 8 | byte_at(text, first + 2)
    if end - first == 3 and (letters | 0x202020 == 0x6E616E or letters | 0x202020 == 0x696E66):
        return True
    return start < end and parse_number(text, start, end, NO)[0] != TEXT


@inline
def _add(pieces: Array, count: int, column: int, name: int, start: int, end: int) -> int:
    piece = pieces[min(count, len(pieces) - 1)]
    piece[_COLUMN], piece[_NAME], piece[_START], piece[_END] = column, name, start, end
    return count + 1


@inline
def _list_vw(text: Array, position: int, end: int, names: Array, pieces: Array) -> int:
    """[label [weight [base]]] [tag]|namespace[:scale] feature[:value] ... |namespace ..."""
    bar = find(text, position, end, _BAR, _BAR)
    if bar == end:
        return -1
    tab = find(text, position, bar, _TAB, _TAB)
    if tab < bar:
        position = tab + 1  # Vowpal Wabbit passes over whatever stands before it.
    count = numbers = 0
    while True:
        start, position = _token(text, position, bar)
        if start == position:
            break
        quoted = byte_at(text, start) == _APOSTROPHE
        if quoted or position == bar:
            count = _add(pieces, count, TAG, start, start + quoted, position)
        elif numbers <= WEIGHT:
            count = _add(pieces, count, LABEL + numbers, start, start, position)
            numbers += 1
        elif numbers == 2 and _is_number(text, start, position):
            # The base's column is listed under the bar. Without one, it goes among the others.
            column = column_of(text_id(text, bar, bar + 1), names)
            count = _add(pieces, count, column if column >= 0 else -2, start, start, position)
            numbers += 1
        else:
            return -1
    while bar < end:
        name = start = bar + 1
        bar = find(text, name, end, _BAR, _BAR)
        while start < bar and byte_at(text, start) > _SPACE and byte_at(text, start) != _COLON:
            start += 1
        scaled = start < bar and byte_at(text, start) == _COLON
        if scaled:
            left, right = _token(text, start + 1, bar)
            if not _is_number(text, left, right):
                return -1
        count = _add(pieces, count, column_of(text_id(text, name, start), names), name, start, bar)
    return count


@inline
def _list_tokens(
    text: Array, position: int, end: int, form: int, names: Array, pieces: Array
) -> int:
    """libsvm: label [qid:n] index:value. libffm: label field:index:value. Slots: name:value."""
    count = 0
    if form != SLOT:
        end = find(text, position, end, _HASH, _HASH)
    pairs, is_libsvm = end, form in (LIBSVM, WEIGHED_LIBSVM)
    while True:
        start, position = _token(text, position, end)
        if start == position:
            break
        colon = find(text, start, position, _COLON, _COLON)
        if colon == position:
            if form == SLOT or count or pairs < end:
                return -1
            count = _add(pieces, count, LABEL, start, start, position)
        elif form == WEIGHED_LIBSVM and count == 0:
            count = _add(pieces, count, LABEL, start, start, colon)
            count = _add(pieces, count, _LIBSVM_WEIGHT, start, colon + 1, position)
        elif is_libsvm and colon - start == 3 and byte_at(text, start) == _Q and pairs == end:
            count = _add(pieces, count, _QUERY, start, colon + 1, position)
        elif is_libsvm:
            if not (_is_index(text, start, colon) and _is_number(text, colon + 1, position)):
                return -1
            pairs = min(pairs, start)
        else:
            if form == LIBFFM:
                second = find(text, colon + 1, position, _COLON, _COLON)
                indices = _is_index(text, start, colon) and _is_index(text, colon + 1, second)
                if not (indices and _is_number(text, second + 1, position)):
                    return -1
            column = column_of(text_id(text, start, colon), names)
            count = _add(pieces, count, column, start, colon + 1, position)
    return _add(pieces, count, _PAIRS, pairs, pairs, end) if pairs < end else count


@inline
def _gather(text: Array, pieces: Array, form: int, spare: int, sizes: Array, cells: Array) -> int:
    """Set one row's `cells` from its pieces. Returns the end of the copies."""
    others = len(cells) - 1
    for column in range(len(cells)):
        cells[column, 0] = cells[column, 1] = sizes[column] = 0
    # A piece's mark and name take up to 4 bytes more than its text. Only a lone piece has none.
    joined = False
    for piece in pieces:
        column = piece[_COLUMN] if piece[_COLUMN] >= 0 else others
        repeated = sizes[column] != 0 or piece[_COLUMN] < 0
        sizes[column] += piece[_END] - piece[_NAME] + 4
        cells[column, 0], cells[column, 1] = -1 if repeated else piece[_START], piece[_END]
        joined |= repeated
    if not joined:
        return spare
    for column in range(len(cells)):
        if cells[column, 0] < 0:
            cells[column, 0] = cells[column, 1] = spare
            spare += sizes[column]
        else:
            sizes[column] = 0
    for piece in pieces:
        column = piece[_COLUMN] if piece[_COLUMN] >= 0 else others
        if sizes[column] == 0:
            continue
        at = cells[column, 1]
        if piece[_COLUMN] < 0 or (form == VW and column > TAG):
            text[at] = _BAR
            at += 1
        elif at > cells[column, 0]:
            text[at] = LIST_MARK if form == SLOT else _SPACE
            at += 1
        if piece[_COLUMN] == -2:
            text[at], text[at + 1] = _SPACE, _COLON
            at += 2
        elif piece[_COLUMN] < 0:
            at = copy(text, piece[_NAME], piece[_START], at)
            if form != VW:
                text[at - 1] = _SPACE
        cells[column, 1] = copy(text, piece[_START], piece[_END], at)
    return spare


@kernel
def split_lines(
    text: Array,
    position: int,
    size: int,
    form: int,
    names: Array,
    record: int,
    work: tuple[Array, Array],
    spans: Array,
    records: Array,
    spare: int,
) -> tuple[int, int, int, int, int, int]:
    """Fill `spans` and `records` from the whole lines in `text[position:size]`.

    Copies go to `spare` and on, which needs five times their room. Returns a status, the rows
    written, the start of a faulty line, where to go on, the number of the faulty line or else of
    the next, and the end of the copies.
    """
    pieces, sizes = work
    row = 0
    while position < size and row < len(spans):
        end = find(text, position, size, _LF, _CR)
        after = end + 1 + (byte_at(text, end) == _CR and byte_at(text, end + 1) == _LF)
        first = _token(text, position, end)[0]
        if first < end and byte_at(text, first) != _HASH:
            if form == VW:
                count = _list_vw(text, position, end, names, pieces)
            else:
                count = _list_tokens(text, position, end, form, names, pieces)
            if not 0 <= count < len(pieces):
                status = MALFORMED if count < 0 else TOO_MANY_PIECES
                return status, row, position, after, record, spare
            spare = _gather(text, pieces[:count], form, spare, sizes, spans[row])
            records[row] = record
            row += 1
        position, record = after, record + 1
    return FINE, row, position, position, record, spare


@kernel
def first_holding(text: Array, spans: Array, column: int, byte: int) -> int:
    """The first row whose cell in a column holds the byte, or -1."""
    for row in range(len(spans)):
        start, end = cell_at(text, spans, row, column)
        if find(text, start, end, byte, byte) < end:
            return row
    return -1
