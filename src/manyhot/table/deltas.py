"""Deltas: what has changed in a table since some step, and how a copy takes that over.

A delta is a snapshot of the IDs that were seen since then, with the keys of those that were
removed. A slot already has its ID's last step, so only removals need a log.
"""

from collections import deque
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import SLOT, sum_hashes
from manyhot.ranks import Ranks
from manyhot.table.base import KEYS, BaseTable
from manyhot.table.snapshot import SNAPSHOT_NAMES, check_arrays, take_snapshot

# With `whole`, a delta replaces all IDs. `checksum` is that of the IDs that it must lead to.
DELTA_NUMBERS = ("since", "whole", "checksum", "serial")
DELTA_ARRAYS = (*SNAPSHOT_NAMES, "removed_fields", "removed_ids")
# The log holds this many removals, or one for every two IDs of the table if that is more.
_FEWEST_LOGGED = 1 << 16
_IDS_PER_LOGGED = 2


class RemovalLog:
    """The IDs that a table has forgotten lately. `last_step` is when it last did, or -1."""

    def __init__(self, last_step: int) -> None:
        self.last_step = last_step
        self._complete_since = last_step + 1
        self._entries: deque[tuple[int, Array, Array]] = deque()
        self._size = 0

    @property
    def nbytes(self) -> int:
        return sum(fields.nbytes + ids.nbytes for _, fields, ids in self._entries)

    def add(self, slots: Array, table: BaseTable) -> None:
        self.last_step = table.step
        self._entries.append((table.step, slots["tag"] - 1, slots["id"].copy()))
        self._size += len(slots)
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
                fields.append(removed_fields)
                ids.append(removed_ids)
        return np.concatenate(fields), np.concatenate(ids)


def take_delta(
    table: BaseTable, log: RemovalLog, since: int, field: int | None, ranks: Ranks
) -> dict[str, Array]:
    """All ranks' changes to one field or to all, but for the table's header and the `serial`."""
    whole = not all(ranks.gather("a delta", log.reaches(since)))
    arrays = take_snapshot(table, 0 if whole else since, field)
    fields, ids = log.since(table.step + 1 if whole else since)
    wanted = slice(None) if field is None else fields == field
    arrays["removed_fields"] = fields[wanted]
    arrays["removed_ids"] = ids[wanted]
    if ranks.size > 1:
        arrays = {name: ranks.all_gather("a delta", x) for name, x in arrays.items()}
    numbers = {"since": since, "whole": whole, "checksum": _total(table.checksum(field), ranks)}
    return arrays | {name: np.array(x, np.int64) for name, x in numbers.items()}


def own_share(delta: Mapping[str, Array], ranks: Ranks) -> dict[str, Array]:
    """The delta less the IDs that other ranks own."""
    keys = {name: delta[name] for name in ("removed_ids", "removed_fields")}
    check_arrays(keys, {"removed_ids": np.int64, "removed_fields": np.int32}, {})
    share = dict(delta)
    for prefix in ("", "waiting_", "removed_") if ranks.size > 1 else ():
        is_own = ranks.owners(delta[prefix + "fields"], delta[prefix + "ids"]) == ranks.rank
        names = [prefix + key + "s" for key in KEYS] + ([] if prefix else ["weight", "given"])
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

    result = table.checksum(field) - _checksum_of_rows(table, *outgoing) + incoming.checksum(field)
    if _total(result, ranks) != delta["checksum"]:
        raise ValueError(
            "this delta does not lead to the IDs of the table that made it: it is for another "
            "table, or this one has changed since the step that it starts from"
        )
    table.reserve(table.next_row + len(incoming), table.waiting + incoming.waiting)
    table.remove(*outgoing)
    for part in incoming.parts():
        table.restore(table.completed(part))


def _checksum_of_rows(table: BaseTable, fields: Array, ids: Array) -> int:
    """What those of these IDs that have a row add to the table's checksum. They may repeat."""
    rows, places = np.unique(table.find(fields, ids), return_index=True)
    places = places[rows >= 0]
    slots = np.zeros(len(places), SLOT)
    slots["tag"] = fields[places] + 1
    slots["id"] = ids[places]
    return int(sum_hashes(slots, -1))


def _total(checksum: int, ranks: Ranks) -> int:
    """The sum of all ranks' checksums, cut to fit an int64."""
    return int(sum(ranks.gather("a delta", checksum))) % 2**63
