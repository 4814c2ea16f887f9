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
from manyhot.table.snapshot import check_arrays, in_order

_ROWS_COMPARED = 64


class History:
    """What a source tells of the rows that a delta leaves. It takes their slots in pieces."""

    def __init__(self) -> None:
        self.checksum = 0
        self._latest = np.empty(0, SLOT)

    def add(self, slots: Array, is_left: Array) -> None:
        self.checksum += int(sum_histories(slots, is_left))
        last_step = max((slots["step"] * is_left).max(initial=0), *self._latest["step"], 0)
        latest = slots[is_left & (slots["step"] == last_step)]
        latest = np.concatenate([latest, self._latest[self._latest["step"] == last_step]])
        self._latest = in_order(latest)[:_ROWS_COMPARED]

    def compared_rows(self, table: BaseTable) -> dict[str, Array]:
        return {
            "compared_fields": self._latest["tag"] - 1,
            "compared_ids": self._latest["id"].copy(),
            "compared_weight": table.read(self._latest, "weight"),
        }


def checksum_without(table: BaseTable, rows: Array, field: int | None) -> int:
    """A copy's `History.checksum`, if these rows go."""
    is_left = np.ones(table.next_row, np.bool_)
    is_left[rows] = False
    pieces = table.slots(admitted=True, field=field)
    return sum(int(sum_histories(slots, is_left[slots["row"]])) for slots in pieces)


def has_compared_rows(table: BaseTable, delta: Mapping[str, Array]) -> bool:
    """Whether a copy has the delta's `compared_rows`, as nearly as its type can hold them."""
    vectors = {"compared_ids": np.int64, "compared_fields": np.int32}
    widths = {"compared_weight": table.widths["weight"]}
    check_arrays(
        {name: delta[name] for name in (*vectors, *widths) if name in delta}, vectors, widths
    )
    slots = np.zeros(len(delta["compared_ids"]), SLOT)
    fields = np.ascontiguousarray(delta["compared_fields"])
    slots["row"] = table.find(fields, np.ascontiguousarray(delta["compared_ids"]))
    if (slots["row"] < 0).any():
        return False
    expected = delta["compared_weight"].astype(table.dtype)
    if table.half:
        expected = table.half.unpack(table.half.pack(expected), table.widths["weight"])
    return np.array_equal(table.read(slots, "weight"), expected, equal_nan=True)
