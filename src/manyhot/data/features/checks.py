"""Refuse cells that a column's role would read as something else, with no error to show it."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import LIST_SEPARATOR, Cells, excerpt
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column
from manyhot.data.kernels import lists
from manyhot.data.kernels.values import INTEGER, MISSING_IDS
from manyhot.errors import InputError

EXACT_IN_FLOAT32 = 2**24
ROUNDED_ID = (
    "a float that may have lost the digits of an exact ID; keep IDs as integers or text (Int64 in "
    "pandas, Text in a spreadsheet), or give amounts the role amount with --role"
)
# Fewer different cells that are no times may be placeholders, such as 0000-00-00 and "never".
_LEAST_UNREAD_TIMES = 10
_OTHER_SEPARATORS = ",; "


def form_problem(column: Column, form: str | None) -> str | None:
    """What is wrong with a "list" or "weighted" names in this column, if anything is."""
    if form and not column.may_hold_many:
        return "many values, but the model reads one"
    if form == "weighted" and column.role != "weighted" and Rule.DISTINCT_FORMS in column.rules:
        return "names with values, but the model reads a list"
    return None


def check_cells(column: Column, cells: Cells) -> None:
    name = column.name
    if problem := form_problem(column, (cells.forms or {}).get(name)):
        raise InputError(f"{cells.source}: column {excerpt(name)} holds {problem}")
    if cells.forms is None and column.separator == LIST_SEPARATOR:
        _check_written_lists(column, cells)
    if cells.forms is None and column.role == "weighted" and Rule.DISTINCT_FORMS in column.rules:
        rows = np.flatnonzero(_starts_with(cells, name, b"{["))
        if len(rows):
            raise cells.fault(rows[0], name, "but the model reads tokens, as in a:0.5 b:2")
    if column.large_ids and cells.float_bits.get(name) == 32 and not column.holds_many:
        kinds, amounts, _ = cells.numbers(name)
        rows = np.flatnonzero((kinds == INTEGER) & (np.abs(amounts) >= EXACT_IN_FLOAT32))
        if len(rows):
            raise cells.fault(rows[0], name, ROUNDED_ID)


def check_times(column: Column, cells: Cells, seconds: Array) -> None:
    """A stray cell among times is an ID, but a block of them is in a spelling that is not read."""
    is_unread = np.isnan(seconds)
    if column.role != "time" or np.count_nonzero(is_unread) < _LEAST_UNREAD_TIMES:
        return
    ids = cells.ids(column.name)
    unread = np.setdiff1d(ids[is_unread], MISSING_IDS.view(np.int64))
    if len(unread) < _LEAST_UNREAD_TIMES or Rule.SPREADSHEET_DATES not in column.rules:
        return
    if len(unread) > len(np.unique(ids[~is_unread])):
        problem = "which like most there is not a time in a spelling that manyhot reads"
        raise cells.fault(int(np.isin(ids, unread).argmax()), column.name, problem)


def kernel_fault(column: Column, cells: Cells, row: int, code: int) -> InputError:
    """The error for what `write_features` has found in a cell."""
    name = column.name
    if code == lists.AMBIGUOUS_NUMBER:
        problem = "whose comma could mark decimals or thousands; pass --decimal , or ."
        return cells.fault(row, name, problem)
    if code == lists.ROUNDED_ID:
        return cells.fault(row, name, ROUNDED_ID)
    if code == lists.DATE_AMONG_NUMBERS:
        problem = (
            "a date, but the model reads numbers there; if a spreadsheet saved the first dates "
            "as numbers, train anew with the role time, by --role"
        )
        return cells.bad_row(row, name, problem)
    if code == lists.UNEVEN_VECTOR:
        problem = f"but its vectors must all have the same length, {len(column.centres):,}"
        return cells.bad_row(row, name, problem)
    return cells.bad_row(row, name, "but a vector takes only finite numbers")


def _check_written_lists(column: Column, cells: Cells) -> None:
    name = column.name
    if Rule.WRITTEN_LISTS not in column.rules:
        raise InputError(
            f"{cells.source}: the model reads lists in column {excerpt(name)}, and knows no "
            "separator for text; give Parquet, or train anew"
        )
    bare = np.flatnonzero(~_starts_with(cells, name, b"[{("))
    ids, firsts = np.unique(cells.ids(name)[bare], return_index=True)
    for row in np.sort(bare[firsts[~np.isin(ids, MISSING_IDS.view(np.int64))]]):
        text = cells.cell(row, name).strip()
        is_known = "|" in text or text.startswith(("[", "{", "("))
        if not is_known and any(separator in text for separator in _OTHER_SEPARATORS):
            problem = "but the model reads lists like [a, b] or a|b; for others, train with --multi"
            raise cells.fault(row, name, problem)


def _starts_with(cells: Cells, name: str, marks: bytes) -> Array:
    starts, ends = cells.spans[:, cells.columns[name]].T
    found: Array = np.isin(cells.text[starts], list(marks)) & (starts < ends)
    return found
