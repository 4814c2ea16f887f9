"""A table's place in a chain of deltas, as their source or as a copy that applies them."""

import itertools
from collections.abc import Mapping

from manyhot.table.base import BaseTable


class DeltaChain:
    """Refuses deltas out of turn. Each feature of a collection may follow a chain of its own."""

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
