"""Read a log's users, items and times."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import LIST_SEPARATOR, Cells, excerpt
from manyhot.data.features.times import ClockReader
from manyhot.data.kernels.lists import find_items
from manyhot.data.kernels.values import MISSING_IDS
from manyhot.data.log import Log
from manyhot.data.selection import Selection, folded
from manyhot.errors import InputError
from manyhot.progress import OnProgress, Progress
from manyhot.recommending.columns import refuse_negatives
from manyhot.recommending.histories import Histories, Interactions, in_order
from manyhot.recommending.names import UNKNOWN, Names, Numbering, starts_of
from manyhot.recommending.state import Columns

# A row whose time cannot be read counts as the oldest.
NO_TIME = -np.inf
_MISSING = MISSING_IDS.view(np.int64)


class _FilledCells(NamedTuple):
    """A block's users, and the items that have a user. Both come as IDs and spans of text.

    Attributes:
        owners: each item's place among the users.
    """

    cells: Cells
    users: tuple[Array, Array]
    items: tuple[Array, Array]
    owners: Array
    times: Array
    skipped: int


def read_rows(
    log: Log, columns: Columns, earlier: Interactions, on_progress: OnProgress
) -> tuple[Interactions, int]:
    """The rows, after the `earlier` ones, and how many others lacked a user or an item."""
    refuse_negatives(log, columns)
    rows, skipped = _read(log, columns, earlier, on_progress)
    if skipped and len(rows) == len(earlier):
        both = f"{excerpt(columns.user)} and {excerpt(columns.item)}"
        raise InputError(f"no row of {log.name} has both {both}")
    return rows, skipped


def _read(
    log: Log, columns: Columns, earlier: Interactions, on_progress: OnProgress
) -> tuple[Interactions, int]:
    """`read_rows`, though no row need have an item. A user who has none still gets a name."""
    users, items = Numbering(earlier.user_names), Numbering(earlier.item_names)
    pieces = [(earlier.users, earlier.items, earlier.times)]
    names = [columns.user, *([columns.clock.name] if columns.clock else [])]
    selection = Selection(columns.item, None, names, layout=columns.layout)
    clock = ClockReader(columns.clock) if columns.clock else None
    count = skipped = 0
    for block in log.survey(selection, lambda cells: _read_block(cells, columns, clock)):
        text = block.cells.text
        owners = users.number(text, *block.users)[block.owners]
        pieces.append((owners, items.number(text, *block.items), block.times))
        count += len(block.times)
        skipped += block.skipped
        on_progress(Progress("Reading", count, log.share_read(block.cells)))
    rows = Interactions(
        users.names(), items.names(), *map(np.concatenate, zip(*pieces, strict=True))
    )
    if columns.clock is None:
        rows.times[len(earlier) :] = earlier.times.max(initial=0) + np.arange(1, count + 1)
    elif (untimed := np.count_nonzero(rows.times[len(earlier) :] == NO_TIME)) > count / 2:
        raise InputError(
            f"{untimed:,} of the {count:,} rows of {log.name} have no time in column "
            f"{excerpt(columns.clock.name)}; mend them, or train with another --time or none"
        )
    if log.sources and not count + skipped:
        raise log.no_rows()
    return rows, skipped


def read_histories(
    log: Log, columns: Columns, known: Names, on_progress: OnProgress
) -> tuple[Names, Histories, int]:
    """Each user's `known` items: by the clock if the log has it, and else as the rows come.

    The last result is how many rows have other items.
    """
    selection = Selection(columns.user, None, layout=columns.layout)
    next(log.repeatable().blocks(selection), None)
    if columns.clock and folded(columns.clock.name) not in map(folded, selection.unread):
        columns = replace(columns, clock=None)
    if not selection.unread:  # It only names users.
        rows, _ = _read(log, replace(columns, item=columns.user), Interactions.empty(), on_progress)
        return rows.user_names, rows.histories(np.full(len(rows.item_names), UNKNOWN)), 0
    rows, _ = _read(log, columns, Interactions.empty(), on_progress)
    if columns.clock:
        rows = in_order(rows, has_clock=True)
    else:
        rows.times[:] = np.nan
    histories = rows.histories(known.find(rows.item_names.ids))
    return rows.user_names, histories, len(rows) - len(histories.items)


def read_items(log: Log, column: str) -> list[str]:
    """The cells of a table's column of items."""
    blocks = log.blocks(Selection(column, None))
    return [text for cells in blocks for text in cells.texts(np.arange(len(cells)), column)]


def _read_block(cells: Cells, columns: Columns, clock: ClockReader | None) -> _FilledCells:
    forms = cells.forms or {}
    if forms.get(columns.user) == "list":
        raise InputError(f"{cells.source}: column {excerpt(columns.user)} holds lists of users")
    times = clock.times(cells) if clock else np.zeros(len(cells))
    times[np.isnan(times)] = NO_TIME
    item_cells, owners = cells, np.arange(len(cells))
    separator = LIST_SEPARATOR if forms.get(columns.item) == "list" else columns.separator
    if separator:
        item_cells, owners = _split(cells, columns.item, separator)
    users, items = cells.plain_ids(columns.user), item_cells.plain_ids(columns.item)
    has_user = ~np.isin(users, _MISSING)
    kept = np.flatnonzero(has_user[owners] & ~np.isin(items, _MISSING))
    user_spans = cells.spans[:, cells.columns[columns.user]].compress(has_user, 0)
    item_spans = item_cells.spans[:, item_cells.columns[columns.item]].take(kept, 0)
    rows = owners[kept]
    return _FilledCells(
        cells,
        users=(users[has_user], user_spans),
        items=(items[kept], item_spans),
        owners=starts_of(has_user)[rows],
        times=times[rows],
        skipped=len(cells) - int(np.count_nonzero(np.bincount(rows))),
    )


def _split(cells: Cells, name: str, separator: str) -> tuple[Cells, Array]:
    """A cell for each value of a column's lists, and the row that it comes from."""
    place = cells.columns[name]
    firsts, ends = cells.spans[:, place].T
    spans = np.empty(((ends - firsts + 1).sum(), 2), np.int32)
    counts = np.zeros(len(cells), np.int64)
    find_items(cells.text, cells.spans, place, ord(separator), spans, counts)
    owners = np.repeat(np.arange(len(cells)), counts)
    return replace(cells, spans=spans[: len(owners)].reshape(-1, 1, 2), columns={name: 0}), owners
