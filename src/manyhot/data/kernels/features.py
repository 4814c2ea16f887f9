"""Turn rows of cells into (field, ID, value) features."""

import math
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.characters import may_be_typeset, plain_text
from manyhot.data.kernels.free_text import put_words
from manyhot.data.kernels.items import PLAIN, open_list, plain_item
from manyhot.data.kernels.lists import (
    AMBIGUOUS_NUMBER,
    DATE_AMONG_NUMBERS,
    NO_ROOM,
    ROUNDED_ID,
    put_ids,
    put_pairs,
    put_sizes,
    put_vector,
)
from manyhot.data.kernels.tokens import Out, put, put_tokens
from manyhot.data.kernels.values import (
    AMBIGUOUS,
    DECIMAL,
    EMPTY_ID,
    FALSE_ID,
    INTEGER,
    MAX_NUMBER_LENGTH,
    ONE_ID,
    TEXT,
    TRUE_ID,
    ZERO_ID,
    bucket_id,
    has_lost_digits,
    interval_id,
    is_date,
    is_missing,
    is_plain_word,
    may_be_interval,
    parse_number,
    read_number,
    short_count,
    text_id,
    word_id,
)
from manyhot.data.kernels.words import (
    BOTH_HALVES,
    LIST_MARK,
    NO,
    ZERO,
    cell_at,
    first_bytes,
    load_word,
    store_word,
)
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import bitmask, lane_numbers, load, lowest_bit, splat, store
from manyhot.kernels.cpu.hashing import combine

MAX_ROW_FEATURES = 1 << 20
AS_ID, AS_FLAG, AS_INTEGER, AS_AMOUNT, AS_TIME, AS_OPEN = range(6)
AS_MULTI, AS_SIZES, AS_VECTOR, AS_TEXT, AS_WEIGHTED = range(6, 11)
# A step of the plan has these as `Column` has them, and the others in the kernel's own terms.
SETTINGS = "bits", "has_months", "with_sizes", "with_ids"
# `time` is the column's place among those of times.
_CODED_SETTINGS = "column", "role", "separator", "time", "order", "has_zone"
# The column's rows in `tables`, which hold its zone or its vectors' standards.
_TABLE = "table_start", "table_end"
# The form of cell that is quick to read here, how many columns of IDs stand side by side from here
# on, and the features that crosses take from this row.
_WORKING_SPACE = "needs", "run", "first", "size"
# Whether the column follows each `Rule` of these names.
RULES = (
    *("written_lists", "missing_words", "truth_numbers", "units", "intervals", "exact_ids"),
    *("vw_tokens", "half_characters", "plain_punctuation"),
    *("spreadsheet_dates", "spreadsheet_rounding"),
    *("calendar_months", "compact_times", "further_times", "zone_names", "distinct_time_parts"),
)
_NUMBERS = *SETTINGS, *_CODED_SETTINGS, *_TABLE, *_WORKING_SPACE
PLAN = np.dtype([*((x, "i8") for x in _NUMBERS), *((x, "?") for x in RULES)], align=True)
NO_FAULT = 0

MAX_PER_CELL = 5
# Vectors are written whole, and may pass the last feature by this many.
SPARE_FEATURES = 16
_LANES = 8
_BITS_OF_FLOAT32 = 23
_DAYS_IN_YEAR = 365.2425
_DAYS_IN_400_YEARS = 146_097
# From 1 March of the year 0.
_DAYS_TO_1970 = 719_468
_FORM, _ID, _RANGE = range(3)
_OTHER, _WORD, _COUNT_OR_EMPTY, _COUNT, _NEVER = range(5)


@inline
def _months_since_1970(days: int) -> int:
    """Years that start in March put the leap day last, and their months follow a pattern."""
    era, day = divmod(days + _DAYS_TO_1970, _DAYS_IN_400_YEARS)
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    return 12 * (400 * era + year - 1970) + (5 * day + 2) // 153 + 2


@inline
def _put_time(out: Out, at: int, field: int, step: Any, seconds: float) -> int:
    """The hour of the week, which crosses take, the hour of the day, weekday, month and year."""
    # Whole numbers divide many times as fast as floats.
    hours = int(np.floor(seconds)) // 3600
    days = hours // 24
    # `combine` would not tell a small change of its state from one of its value.
    shift = np.uint64(32 if step["distinct_time_parts"] else 0)
    at = put(out, at, field, combine(np.uint64(1) << shift, hours % 168), 1.0)
    at = put(out, at, field, combine(np.uint64(2) << shift, hours % 24), 1.0)
    at = put(out, at, field, combine(np.uint64(3) << shift, days % 7), 1.0)
    if step["role"] == AS_OPEN or step["has_months"]:
        if step["calendar_months"]:
            months = _months_since_1970(days)
        else:
            months = int(days * 12 // _DAYS_IN_YEAR)
        at = put(out, at, field, combine(np.uint64(4) << shift, months % 12), 1.0)
        at = put(out, at, field, combine(np.uint64(5) << shift, months // 12), 1.0)
    return at


@inline
def _put_id(
    out: Out, at: int, field: int, step: Any, text: Array, start: int, end: int, spare: Array
) -> int:
    if step["plain_punctuation"]:
        text, start, end = plain_text(text, start, end, spare)
    id_ = text_id(text, start, end)
    if has_lost_digits(step, text, start, end):
        return ROUNDED_ID
    if step["intervals"] and may_be_interval(text, start, end):
        id_ = interval_id(text, start, end)
    elif step["role"] == AS_TIME and step["missing_words"] and is_missing(id_):
        id_ = EMPTY_ID
    elif step["role"] == AS_FLAG and step["truth_numbers"] and np.int64(id_) in (ZERO_ID, ONE_ID):
        id_ = np.uint64(TRUE_ID if np.int64(id_) == ONE_ID else FALSE_ID)
    return put(out, at, field, id_, 1.0)


@inline
def _holds_many(text: Array, start: int, end: int, step: Any) -> bool:
    if step["role"] != AS_OPEN:
        return bool(step["role"] > AS_OPEN)
    if open_list(text, start, end, step["separator"], step["written_lists"])[0] != PLAIN:
        return True
    return plain_item(text, start, end, step["separator"])[2] <= end


@kernel
def _put_many(
    out: Out,
    at: int,
    room: int,
    field: int,
    step: Any,
    text: Array,
    start: int,
    end: int,
    tables: Array,
    letters: Array,
    style: int,
    spare: Array,
) -> int:
    role = step["role"]
    if role == AS_TEXT:
        return put_words(out, at, room, field, text, start, end, letters)
    if role == AS_WEIGHTED:
        return put_pairs(out, at, room, field, step, text, start, end)
    if role in (AS_MULTI, AS_OPEN):
        return put_ids(out, at, room, field, step, text, start, end, spare)
    if role == AS_VECTOR:
        standards = tables[step["table_start"] : step["table_end"]]
        at = put_vector(out, at, room, field, step, text, start, end, standards, style, spare)
        if at < 0 or not step["with_sizes"]:
            return at
    return put_sizes(out, at, room, field, step, text, start, end)


@inline
def _put_cross(out: Out, at: int, field: int, plan: Array, members: Array) -> int:
    """Write every combination of the members' features. Returns -1 if they do not fit."""
    combinations = 1
    for member in members:
        if member >= 0:
            combinations *= plan[member]["size"]
            if at + combinations > len(out[1]):
                return -1
    for combination in range(combinations):
        id_, value, rest = np.uint64(0), 1.0, combination
        for member in members:
            if member >= 0:
                choice, size = plan[member]["first"], plan[member]["size"]
                if size > 1:
                    choice, rest = choice + rest % size, rest // size
                id_, value = combine(id_, out[1][choice]), value * out[2][choice]
        at = put(out, at, field, id_, value)
    return at


@inline
def _put_number(
    out: Out,
    at: int,
    field: int,
    step: Any,
    text: Array,
    start: int,
    end: int,
    style: int,
    spare: Array,
) -> int:
    if step["plain_punctuation"]:
        # `read_number` works at the start of `spare`.
        text, start, end = plain_text(text, start, end, spare[MAX_NUMBER_LENGTH:])
    kind, amount, id_ = read_number(text, start, end, style, spare, step["units"])
    if kind == AMBIGUOUS:
        return AMBIGUOUS_NUMBER
    if (
        kind == TEXT
        and step["spreadsheet_dates"]
        and step["role"] != AS_OPEN
        and is_date(text, start, end)
    ):
        return DATE_AMONG_NUMBERS
    if step["units"] and kind == TEXT and step["role"] == AS_AMOUNT:
        kind, amount = parse_number(text, start, end, NO)  # Among amounts, 1e3 is no code.
    if step["missing_words"] and kind == TEXT and is_missing(id_):
        id_ = EMPTY_ID
    if step["truth_numbers"] and step["role"] != AS_OPEN and np.int64(id_) in (FALSE_ID, TRUE_ID):
        is_true = np.int64(id_) == TRUE_ID
        kind, amount, id_ = INTEGER, 1.0 * is_true, np.uint64(ONE_ID if is_true else ZERO_ID)
    if step["role"] != AS_AMOUNT and has_lost_digits(step, text, start, end):
        return ROUNDED_ID
    if kind == DECIMAL or (kind == INTEGER and step["role"] == AS_AMOUNT):
        # Crosses take a cell's first feature.
        at = put(out, at, field, bucket_id(amount, step["bits"] + 1), 1.0)
        at = put(out, at, field, bucket_id(amount, step["bits"] + 4), 1.0)
        if step["with_ids"]:
            # By its value, since a file may spell 9.90 what a request spells 9.9.
            at = put(out, at, field, bucket_id(amount, _BITS_OF_FLOAT32), 1.0)
    else:
        at = put(out, at, field, id_, 1.0)
        if kind != INTEGER:
            return at
        if step["bits"]:
            at = put(out, at, field, bucket_id(amount, step["bits"]), 1.0)
    return put(out, at, field, bucket_id(amount, 0), 1.0)


@inline
def _put_short_cells(
    out: Out, at: int, field: int, plan: Array, short: Array, first_cell: int, is_crossed: bool
) -> tuple[int, int]:
    """Copy the features that `_read_short_cells` made, up to a cell that needs more work.

    More is written than is kept, which spares a branch for each cell.
    """
    fields, ids, values = out
    forms, short_ids, ranges = short[_FORM], short[_ID], short[_RANGE]
    first = at
    while field < len(plan):
        step = plan[np.uint64(field)]
        cell = np.uint64(first_cell + step["column"])
        form, needs = forms[cell], step["needs"]
        if form < needs:
            break
        if step["run"] > 1:
            others = np.uint64(bitmask(load(forms, cell, _LANES) < _WORD))
            cells = written = min(lowest_bit(others | np.uint64(1 << _LANES)), step["run"])
            own = splat(np.int32(field), _LANES)
            store(fields, at, own + lane_numbers(own))
            store(ids, at, load(short_ids, cell, _LANES))
        else:
            cells, written = 1, 1 + (form + needs == _COUNT + _COUNT_OR_EMPTY)
            store_word(fields, at, np.uint64(field) * BOTH_HALVES)
            ids[np.uint64(at)], ids[np.uint64(at + 1)] = short_ids[cell], ranges[cell]
        if is_crossed:
            for later in range(cells):
                plan[field + later]["first"] = at + later
        at += written
        field += cells
    while first < at:
        store(values, first, splat(np.float32(1), SPARE_FEATURES))
        first += SPARE_FEATURES
    return at, field


@inline
def _prepare(plan: Array) -> None:
    """Set the plan's working space."""
    run = next_column = 0
    for field in range(len(plan) - 1, -1, -1):
        step = plan[field]
        is_count = step["role"] == AS_INTEGER and step["bits"] == 0
        step["needs"] = _WORD if step["role"] == AS_ID else _COUNT_OR_EMPTY if is_count else _NEVER
        step["size"] = 1
        run = run * (next_column == step["column"] + 1) + 1 if step["role"] == AS_ID else 0
        step["run"], next_column = run, step["column"]


@inline
def _read_short_cells(text: Array, spans: Array, size: int, short: Array) -> None:
    """Read every cell as if it were one plain word. With no branches, this runs on vectors.

    One loop would have more constants than there are registers, and take twice as long.
    """
    forms, ids, ranges = short[_FORM], short[_ID], short[_RANGE]
    for cell in range(size):
        ids[cell] = load_word(text, np.uint32(load_word(spans, 2 * cell)))
    for cell in range(size):
        length = _length_of(spans, cell)
        word = first_bytes(np.uint64(ids[cell]), length)
        is_count, count = short_count(word, length)
        forms[cell] = _WORD + is_count * (1 + (length > 0))
        ids[cell], ranges[cell] = word, bucket_id(count, 0)
    for cell in range(size):
        length = _length_of(spans, cell)
        word = np.uint64(ids[cell])
        forms[cell] *= is_plain_word(word, length) & (not may_be_typeset(word))
        ids[cell] = word_id(word, length)


@inline
def _length_of(spans: Array, cell: int) -> int:
    span = load_word(spans, 2 * cell)
    return int(np.int64(span >> np.uint64(32)) - np.int64(np.uint32(span)))


@kernel
def write_features(
    text: Array,
    spans: Array,
    times: Array,
    plan: Array,
    crosses: Array,
    tables: Array,
    letters: Array | None,
    style: int,
    spare: Array,
    short: Array,
    offsets: Array,
    out: Out,
) -> tuple[int, int, int]:
    """Fill `out`, which is fields, IDs and values, with as many whole rows as fit.

    Field f comes from `plan[f]`, and the fields after those from the rows of `crosses`, which
    are padded with -1. `times` has the seconds of each row's columns of times, or NaN.
    `letters` is None if no cell can hold many values, which spares compiling that code.
    `short` is working space, 3 by the cells of some rows. Returns the rows written, and what
    stopped the next one: its field, and NO_FAULT or a code from `lists`.
    """
    _prepare(plan)
    width, room = spans.shape[1], len(out[1]) - MAX_PER_CELL * len(plan) - SPARE_FEATURES
    at = offsets[0] = first_cell = cells_read = ZERO
    for row in range(len(spans)):
        if at > room:
            return row, 0, NO_ROOM
        if first_cell == cells_read:
            first_cell, cells_read = 0, min(short.shape[1], (len(spans) - row) * width)
            _read_short_cells(text, spans[row:], cells_read, short)
        field = ZERO
        while True:
            at, field = _put_short_cells(out, at, field, plan, short, first_cell, len(crosses) > 0)
            if field == len(plan):
                break
            step = plan[field]
            start, end = cell_at(text, spans, row, step["column"])
            step["first"] = at
            role = step["role"]
            if role in (AS_TIME, AS_OPEN) and not math.isnan(times[row, step["time"]]):
                at = _put_time(out, at, field, step, times[row, step["time"]])
            elif role in (AS_ID, AS_FLAG, AS_TIME):
                at = _put_id(out, at, field, step, text, start, end, spare)
            elif letters is None or not _holds_many(text, start, end, step):
                at = _put_number(out, at, field, step, text, start, end, style, spare)
            else:
                if role == AS_WEIGHTED and step["separator"] == LIST_MARK:
                    start = spans[row, step["column"], 0]  # A leading space tells from a scale.
                    at = put_tokens(out, at, room, field, text, start, end, step["vw_tokens"])
                else:
                    at = _put_many(
                        out, at, room, field, step, text, start, end, tables, letters, style, spare
                    )
                at = NO_ROOM if at > room else at
                if role != AS_OPEN:
                    step["size"] = at - step["first"]
            if at < 0:
                return row, field, at
            field += 1
        for cross in range(len(crosses)):
            at = _put_cross(out, at, len(plan) + cross, plan, crosses[cross])
            if at < 0:
                return row, 0, NO_ROOM
        offsets[row + 1] = at
        first_cell += width
    return len(spans), 0, NO_FAULT
