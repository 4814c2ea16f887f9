"""Optimizers' state, kept in columns beside the weights."""

import itertools
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.ranks import Ranks
from manyhot.table.base import BaseTable
from manyhot.table.snapshot import check_arrays, slots_in_order

# The arrays that say whose rows an exported state has.
_ROW_KEYS = {"row_ids": np.int64, "row_fields": np.int32}


@dataclass(frozen=True)
class State:
    """What an optimizer remembers: a number for each weight, or with `per_row` for each row."""

    initial: float = 0.0
    per_row: bool = False

    def width(self, dim: int) -> int:
        return 1 if self.per_row else dim


@dataclass
class _Early:
    """State that was loaded while the weights that belong with it may still be to come."""

    states: Mapping[str, State]
    arrays: Mapping[str, Array]
    written: bool


class OptimizerColumns:
    """The columns of a table that each optimizer owns. They go once their owner has gone."""

    def __init__(self) -> None:
        self._prefixes: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._early: weakref.WeakKeyDictionary[object, _Early] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._weights_are_new = False

    def claim(self, table: BaseTable, owner: object, states: Mapping[str, State]) -> dict[str, str]:
        """Give the owner exactly these states, and return the name of each one's column."""
        if owner not in self._prefixes:
            self._prefixes[owner] = f"{next(self._numbers)}."
        own = self._prefixes[owner]
        names = {name: own + name for name in states}
        if table.columns.keys() == {"weight", *names.values()}:
            return names
        others = tuple(prefix for prefix in self._prefixes.values() if prefix != own)
        widths = {
            name: width
            for name, width in table.widths.items()
            if name == "weight" or name.startswith(others)
        }
        widths |= {own + name: state.width(widths["weight"]) for name, state in states.items()}
        if widths.keys() != table.columns.keys():
            table.change_columns(widths, {own + name: x.initial for name, x in states.items()})
        return names

    def held(self, table: BaseTable, owner: object, states: Mapping[str, State]) -> dict[str, str]:
        """As `claim`, but nothing for an owner that has no state yet."""
        self.settle(table, owner)
        prefix = self._prefixes.get(owner)
        if prefix is None or not any(name.startswith(prefix) for name in table.columns):
            return {}
        return self.claim(table, owner, states)

    def before_step(self, table: BaseTable, owner: object) -> None:
        self._weights_are_new = False
        self.settle(table, owner)
        self._early.pop(owner, None)

    def settle(self, table: BaseTable, owner: object) -> None:
        """Write state that was loaded while the table was empty, or raise."""
        if (early := self._early.get(owner)) and not early.written:
            self._write(table, owner, early.states, early.arrays)
            early.written = True

    def export(
        self, table: BaseTable, owner: object, states: Mapping[str, State]
    ) -> dict[str, Array]:
        """The owner's state by ID, or nothing if it has none yet."""
        columns = self.held(table, owner, states)
        if not columns:
            return {}
        slots = slots_in_order(table, admitted=True)
        arrays = {"row_fields": slots["tag"] - 1, "row_ids": slots["id"].copy()}
        return arrays | {name: table.read(slots, column) for name, column in columns.items()}

    def check(
        self, table: BaseTable, states: Mapping[str, State], arrays: Mapping[str, Array]
    ) -> None:
        """Raise unless `load` can take these arrays."""
        if arrays:
            dim = table.widths["weight"]
            widths = {name: state.width(dim) for name, state in states.items()}
            check_arrays(arrays, _ROW_KEYS, widths)
            if others := arrays.keys() - {*_ROW_KEYS, *states}:
                raise ValueError(f"this optimizer has no state named {', '.join(sorted(others))}")
            if len(table):
                _rows_of(table, arrays)

    def load(
        self,
        table: BaseTable,
        owner: object,
        states: Mapping[str, State],
        arrays: Mapping[str, Array],
    ) -> None:
        """Replace the owner's state. As in torch, the weights may be loaded before or after."""
        self._early.pop(owner, None)
        self.claim(table, owner, {})
        if arrays:
            if written := len(table) > 0 or len(arrays["row_ids"]) == 0:
                self._write(table, owner, states, arrays)
            if not (written and self._weights_are_new):
                copies = {name: array.copy() for name, array in arrays.items()}
                self._early[owner] = _Early(states, copies, written)

    def carry_over(self, old: BaseTable, new: BaseTable, loaded: Collection[object]) -> None:
        """Give the IDs of `new` the state that they have in `old`, but for the `loaded` owners'."""
        prefixes = tuple(x for owner, x in self._prefixes.items() if owner not in loaded)
        carried = {name: x for name, x in old.widths.items() if name.startswith(prefixes)}
        if not carried:
            return
        new.change_columns(
            new.widths | carried, {name: old.initial.get(name, 0) for name in carried}
        )
        for slots in old.slots(admitted=True):
            rows = new.find(slots["tag"] - 1, np.ascontiguousarray(slots["id"]))
            stays = rows >= 0
            for name in carried:
                new.write(rows[stays], name, old.read(slots[stays], name))

    def move_to(self, table: BaseTable) -> None:
        """Newly loaded weights get the state that was loaded just before them."""
        for owner, early in self._early.items():
            try:
                self._write(table, owner, early.states, early.arrays)
            except ValueError:
                if not early.written:
                    raise
        self.forget_early()

    def forget_early(self) -> None:
        self._early.clear()
        self._weights_are_new = True

    def _write(
        self,
        table: BaseTable,
        owner: object,
        states: Mapping[str, State],
        arrays: Mapping[str, Array],
    ) -> None:
        rows = _rows_of(table, arrays)
        for name, column in self.claim(table, owner, states).items():
            table.write(rows, column, arrays[name])


def own_state(arrays: Mapping[str, Array], ranks: Ranks) -> Mapping[str, Array]:
    """A whole table's exported state, less that of the IDs that other ranks own."""
    if ranks.size == 1 or not arrays:
        return arrays
    check_arrays(arrays, _ROW_KEYS, {})
    is_own = ranks.owners(arrays["row_fields"], arrays["row_ids"]) == ranks.rank
    return {name: array[is_own] for name, array in arrays.items()}


def _rows_of(table: BaseTable, arrays: Mapping[str, Array]) -> Array:
    rows = table.find(*(np.ascontiguousarray(arrays[name]) for name in ("row_fields", "row_ids")))
    if (rows < 0).any():
        raise ValueError(
            "the optimizer's state names IDs that the table lacks; "
            "first load the model's state_dict that was saved with it"
        )
    if len(rows) and np.bincount(rows).max() > 1:
        raise ValueError("an ID occurs twice in the optimizer's state")
    return rows
