"""Whether a copy has the same past as the source of a delta, in the rows that the delta leaves.

A trainer that goes back to a checkpoint passes through the same steps again, with other results.
Other batches show in the IDs' counts and ages, which the index has. The same batches with other
gradients show in the weights. Reading all of those would cost as much as a whole delta, so a few
of the rows that were trained last stand for them.
"""

from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import SLOT
from manyhot.kernels.cpu.search import sum_histories
from manyhot.table.base import BaseTable
from manyhot.table.snapshot import check_arrays

_ROWS_COMPARED = 64


class History:
    """What a source tells of the rows that a delta leaves. It takes their slots in pieces."""

    def __init__(self) -> None:
        self.checksum = 0
        self._latest = np.zeros(_ROWS_COMPARED, SLOT)
        self._ranks = np.zeros(_ROWS_COMPARED, np.uint64)

    def add(self, slots: Array, is_left: Array) -> None:
        self.checksum += int(sum_histories(slots, is_left, self._latest, self._ranks))

    def compared_rows(self, table: BaseTable) -> dict[str, Array]:
        slots = self._latest[self._latest["tag"] != 0]
        return {
            "compared_fields": slots["tag"] - 1,
            "compared_ids": slots["id"].copy(),
            "compared_weight": table.read(slots, "weight"),
        }


def checksum_without(table: BaseTable, rows: Array, field: int | None) -> int:
    """A copy's `History.checksum`, if these rows go."""
    is_left = np.ones(table.next_row, np.bool_)
    is_left[rows] = False
    history = History()
    for slots in table.slots(admitted=True, field=field):
        history.add(slots, is_left[slots["row"]])
    return history.checksum


def has_compared_rows(table: BaseTable, delta: Mapping[str, Array]) -> bool:
    """Whether a copy has the delta's `compared_rows`, as nearly as its type can hold them."""
    vectors = {"compared_ids": np.int64, "compared_fields": np.int32}
    check_arrays(delta, vectors, {"compared_weight": table.widths["weight"]})
    slots = np.zeros(len(delta["compared_ids"]), SLOT)
    fields = np.ascontiguousarray(delta["compared_fields"])
    slots["row"] = table.find(fields, np.ascontiguousarray(delta["compared_ids"]))
    if (slots["row"] < 0).any():
        return False
    expected = delta["compared_weight"].astype(table.dtype)
    if table.half:
        expected = table.half.unpack(table.half.pack(expected), table.widths["weight"])
    return np.array_equal(table.read(slots, "weight"), expected, equal_nan=True)
