"""Deltas: what has changed in a table since some step, and how a copy takes that over.

A delta is a snapshot of the IDs that were seen or trained since then, with the keys of those that
were removed.
"""

import itertools
from collections import deque
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import SLOT, sum_hashes
from manyhot.ranks import Ranks
from manyhot.table.base import KEYS, BaseTable, Removed, SupportsArray
from manyhot.table.history import History, checksum_without, has_compared_rows
from manyhot.table.snapshot import (
    SNAPSHOT_NAMES,
    check_arrays,
    in_order,
    slots_in_order,
    snapshot_of,
)
from manyhot.table.uncounted import UncountedSteps

# With `whole`, a delta replaces all IDs. `checksum` is that of the IDs that it must lead to.
DELTA_NUMBERS = ("since", "whole", "checksum", "serial")
DELTA_ARRAYS = (*SNAPSHOT_NAMES, "removed_fields", "removed_ids")
# The log holds this many removals, or one for every two IDs of the table if that is more.
_FEWEST_LOGGED = 1 << 16
_IDS_PER_LOGGED = 2


class ChangeLog:
    """What a table's slots do not show: the IDs that it has forgotten, or trained uncounted.

    It starts empty, after the `last_step` at which either happened, or -1.
    """

    def __init__(self, last_step: int) -> None:
        self.uncounted = UncountedSteps()
        self._last_removal = last_step
        self._complete_since = last_step + 1
        self._entries: deque[tuple[int, SupportsArray, SupportsArray]] = deque()
        self._size = 0

    def last_step(self, table: BaseTable) -> int:
        """The last step at which either may have happened. A graph's replay leaves no note."""
        if self.uncounted.is_captured:
            return table.step
        return max(self._last_removal, self.uncounted.last_step)

    @property
    def nbytes(self) -> int:
        removed = sum(fields.nbytes + ids.nbytes for _, fields, ids in self._entries)
        return removed + self.uncounted.nbytes

    def add(self, removed: Removed, table: BaseTable) -> None:
        self._last_removal = table.step
        self._entries.append((table.step, removed.fields, removed.ids))
        self._size += len(removed.ids)
        while self._size > max((len(table) + table.waiting) // _IDS_PER_LOGGED, _FEWEST_LOGGED):
            step, _, ids = self._entries.popleft()
            self._size -= len(ids)
            self._complete_since = step + 1

    def reaches(self, step: int) -> bool:
        return step >= self._complete_since

    def since(self, step: int) -> tuple[Array, Array]:
        """The fields and IDs of the removals at this step and later."""
        fields = [np.empty(0, np.int32)]
        ids = [np.empty(0, np.int64)]
        for removed_at, removed_fields, removed_ids in self._entries:
            if removed_at >= step:
                fields.append(np.asarray(removed_fields))
                ids.append(np.asarray(removed_ids))
        return np.concatenate(fields), np.concatenate(ids)


class DeltaChain:
    """A table's place in a chain of deltas, as their source or as a copy that applies them.

    It refuses deltas out of turn. Each feature of a collection may follow a chain of its own.
    """

    def __init__(self) -> None:
        # These tell the order of deltas that end at the same step.
        self.serials = itertools.count()
        # The step and serial of the last delta for each field, or for None, the whole table.
        self._applied: dict[int | None, tuple[int, int]] = {}

    def place(self, table: BaseTable, field: int | None) -> tuple[int, int]:
        """The step that the field is at, and the serial of the delta that took it there, or -1."""
        return self._applied.get(field) or self._applied.get(None) or (table.step, -1)

    def check(self, table: BaseTable, numbers: Mapping[str, int], field: int | None) -> None:
        step, serial = self.place(table, field)
        is_blank = step == 0 and table.size(field, admitted=True) == 0
        if numbers["seed"] != table.seed and not is_blank:
            raise ValueError("this delta is for another table: their seeds differ")
        if numbers["since"] != step or (numbers["step"], numbers["serial"]) <= (step, serial):
            raise ValueError(
                f"this delta leads from step {numbers['since']} to {numbers['step']}, but the "
                f"table is at step {step}; apply each delta once, in the order in which they came"
            )

    def note_applied(self, table: BaseTable, numbers: Mapping[str, int], field: int | None) -> None:
        """Call this before the table's step moves, which the other fields are still at."""
        if field is None:
            self._applied.clear()
        self._applied.setdefault(None, (table.step, -1))
        self._applied[field] = numbers["step"], numbers["serial"]

    def note_training(self) -> None:
        self._applied.clear()


def take_delta(
    table: BaseTable, log: ChangeLog, since: int, field: int | None, ranks: Ranks
) -> dict[str, Array]:
    """All ranks' changes to one field or to all, but for the table's header and the `serial`."""
    whole = not all(ranks.gather("a delta", log.reaches(since)))
    first_step = 0 if whole else since
    changed = []
    history = History()
    for slots in table.slots(admitted=True, field=field):
        is_changed = (slots["step"] >= first_step) | log.uncounted.since(first_step, slots["id"])
        changed.append(slots.take(is_changed.nonzero()[0]))
        history.add(slots, ~is_changed)
    waiting = slots_in_order(table, admitted=False, since=first_step, field=field)
    arrays = snapshot_of(table, in_order(np.concatenate(changed)), waiting)
    arrays |= history.compared_rows(table)
    fields, ids = log.since(table.step + 1 if whole else since)
    wanted = slice(None) if field is None else fields == field
    arrays["removed_fields"] = fields[wanted]
    arrays["removed_ids"] = ids[wanted]
    if ranks.size > 1:
        arrays = {name: ranks.all_gather("a delta", x) for name, x in arrays.items()}
    numbers = {"since": since, "whole": whole, "checksum": _total(table.checksum(field), ranks)}
    numbers["history"] = _total(history.checksum, ranks)
    return arrays | {name: np.array(x, np.int64) for name, x in numbers.items()}


def own_share(delta: Mapping[str, Array], ranks: Ranks) -> dict[str, Array]:
    """A delta or a snapshot, less the IDs that other ranks own."""
    share = dict(delta)
    for prefix in ("", "waiting_", "removed_", "compared_"):
        if prefix + "ids" not in delta:
            continue
        check_arrays(delta, {prefix + "ids": np.int64, prefix + "fields": np.int32}, {})
        if ranks.size > 1:
            is_own = ranks.owners(delta[prefix + "fields"], delta[prefix + "ids"]) == ranks.rank
            names = [prefix + name for name in (*(key + "s" for key in KEYS), "weight", "given")]
            share |= {name: delta[name][is_own] for name in names if name in delta}
    return share


def apply_delta(
    table: BaseTable,
    delta: Mapping[str, Array],
    incoming: BaseTable,
    field: int | None,
    ranks: Ranks,
) -> None:
    """Replace IDs by those `incoming`, which hold the delta's snapshot, or raise ValueError."""
    fields = [delta[prefix + "fields"] for prefix in ("removed_", "", "waiting_")]
    ids = [delta[prefix + "ids"] for prefix in ("removed_", "", "waiting_")]
    for admitted in (True, False) if delta["whole"] else ():
        for slots in table.slots(admitted=admitted, field=field):
            fields.append(slots["tag"] - 1)
            ids.append(slots["id"])
    outgoing = np.concatenate(fields), np.concatenate(ids)

    rows, outgoing_checksum = _rows_among(table, *outgoing)
    result = table.checksum(field) - outgoing_checksum + incoming.checksum(field)
    if _total(result, ranks) != delta["checksum"]:
        raise ValueError(
            "this delta does not lead to the IDs of the table that made it: it is for another "
            "table, or this one has changed since the step that it starts from"
        )
    # A delta of format version 2 tells no history.
    if "history" in delta:
        ages_agree = _total(checksum_without(table, rows, field), ranks) == delta["history"]
        weights_agree = all(ranks.gather("a delta", has_compared_rows(table, delta)))
        if not (ages_agree and weights_agree):
            raise ValueError(
                "this delta comes from another history: the table that made it was not like this "
                f"one at step {delta['since']}, as when a trainer has gone back to an earlier "
                "checkpoint. Start this copy again from a checkpoint of that trainer"
            )
    table.reserve(table.next_row + len(incoming), table.waiting + incoming.waiting)
    table.remove(*outgoing)
    for part in incoming.parts():
        table.restore(table.completed(part))


def _rows_among(table: BaseTable, fields: Array, ids: Array) -> tuple[Array, int]:
    """The rows of these IDs, which may repeat, and what they add to the table's checksum."""
    rows, places = np.unique(table.find(fields, ids), return_index=True)
    places = places[rows >= 0]
    slots = np.zeros(len(places), SLOT)
    slots["tag"] = fields[places] + 1
    slots["id"] = ids[places]
    return rows[rows >= 0], int(sum_hashes(slots, -1))


def _total(checksum: int, ranks: Ranks) -> int:
    """The sum of all ranks' checksums, cut to fit an int64."""
    return int(sum(ranks.gather("a delta", checksum))) % 2**63
