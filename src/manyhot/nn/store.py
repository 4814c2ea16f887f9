"""What stands behind `layer.table`: its back end, its optimizers' state and its lock."""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import ADMIT, MAX_COUNT, READ
from manyhot.nn.replay import LookupLog
from manyhot.nn.steps import GroupRule, StepClock, by_rate
from manyhot.ragged.checks import check_bags
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.backend import (
    TORCH_TYPES,
    BaggedIds,
    LocalLookup,
    Lookup,
    RowGradient,
    empty_table,
    weight_type,
)
from manyhot.table.base import BaseTable, Removed
from manyhot.table.cpu.table import Table
from manyhot.table.deltas import (
    DELTA_ARRAYS,
    DELTA_NUMBERS,
    ChangeLog,
    DeltaChain,
    apply_delta,
    own_share,
    take_delta,
)
from manyhot.table.devices import backend_for
from manyhot.table.snapshot import integers_of, restore_snapshot
from manyhot.table.state import OptimizerColumns, State, own_state
from manyhot.table.usage import Usage
from manyhot.torch_internals import is_in_backward

# The numbers that are saved beside the rows.
HEADER = ("num_fields", "seed", "step", "lookups", "counting", "last_removal")


def completed(header: Mapping[str, int]) -> dict[str, int]:
    """A saved header, with what format version 1 lacks."""
    return {"counting": 1, "last_removal": header["step"], **header}


# While this is set, `state_dict` and `load_state_dict` pass over tables.
TABLES_LEFT_OUT = contextvars.ContextVar("tables_left_out", default=False)


@contextlib.contextmanager
def tables_left_out() -> Iterator[None]:
    token = TABLES_LEFT_OUT.set(True)
    try:
        yield
    finally:
        TABLES_LEFT_OUT.reset(token)


class TableStore:
    """A table's rows, as the layers, optimizers and checkpoints of this package use them.

    Here they are all in one process. `distributed` has a subclass that spreads them over ranks.
    Arguments are already checked. Callers hold `lock`, because kernels release the GIL and growth
    moves the memory that they read. An `owner` is an optimizer.
    """

    ranks: Ranks = SINGLE_PROCESS

    def __init__(
        self, contents: Table, device: torch.device, fields: Array, padding_id: int | None
    ) -> None:
        self.backend = backend_for(device, contents)
        self.dim = contents.widths["weight"]
        # The numbers (int32) of the fields, rising.
        self.fields = fields
        self.padding_id = padding_id
        self.counting = True
        self.lock = threading.RLock()
        # How often the weights of existing rows have changed.
        self.writes = 0
        self._reserved = 0
        self.optimizer_columns = OptimizerColumns()
        self._log = LookupLog()
        self._clock = StepClock()
        self._start_history(last_removal=-1)

    @property
    def core(self) -> BaseTable:
        return self.backend.core

    @property
    def dtype(self) -> torch.dtype:
        return weight_type(self.backend.core)

    @property
    def real(self) -> torch.dtype:
        """The type of the arithmetic, of gradients and of optimizers' state."""
        return TORCH_TYPES[self.backend.core.dtype]

    @property
    def nbytes(self) -> int:
        return self.core.nbytes + self._removals.nbytes

    # Rows by ID

    def find(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self.backend.find(fields, ids)

    def read(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self.backend.read(fields, ids)

    def counts(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self.backend.counts(fields, ids)

    def write(self, fields: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.backend.write(fields, ids, weights)
        self.writes += 1

    def remove(self, fields: Tensor, ids: Tensor) -> None:
        self.backend.remove(fields, ids)

    def top_k(self, queries: Tensor, k: int, field: int) -> tuple[Tensor, Tensor]:
        return self.backend.top_k(queries, k, field)

    def stats(self, field: int | None) -> dict[str, int]:
        return self._usage.report(self.core, field)

    # Deltas, of one field or with None of all

    def step(self, field: int | None) -> int:
        """The number of steps. In a copy, a field stays behind until it takes its own delta."""
        step, _ = self._chain.place(self.core, field)
        return step

    def changes(self, since: int, field: int | None) -> dict[str, Array]:
        numbers = self.header() | {"serial": next(self._chain.serials)}
        arrays = take_delta(self.core, self._removals, since, field, self.ranks)
        return arrays | {name: np.array(x, np.int64) for name, x in numbers.items()}

    def apply(self, delta: Mapping[str, Array], field: int | None) -> None:
        if lacking := {*DELTA_ARRAYS, *DELTA_NUMBERS, *HEADER} - delta.keys():
            raise ValueError(f"this is no delta: it lacks {', '.join(sorted(lacking))}")
        core = self.core
        numbers = integers_of(delta, (*DELTA_NUMBERS, *HEADER))
        self._chain.check(core, numbers, field)
        delta = own_share(delta, self.ranks)
        fields = self.fields
        if field is not None:
            fields = np.array([field])
            # A feature is known by its name, whatever others share its table here or there.
            numbers["num_fields"] = len(self.fields)
        incoming = self.blank(numbers)
        restore_snapshot(incoming, delta, fields)
        keys = np.ascontiguousarray(delta["fields"]), np.ascontiguousarray(delta["ids"])
        replaced = core.find(*keys) >= 0
        apply_delta(core, delta, incoming, field, self.ranks)
        self._chain.note_applied(core, numbers, field)
        core.seed = incoming.seed
        core.step = incoming.step
        core.lookups = incoming.lookups
        self.writes += 1
        self._removals = ChangeLog(numbers["last_removal"])
        # A row that was only replaced has not gone.
        self._usage.note_evicted(delta["fields"][replaced], -1)

    # A training step

    def look_up(self, bagged: BaggedIds, action: int, *, for_backward: bool) -> Lookup:
        if bagged.offsets is not None and not self.backend.checks_offsets:
            bagged.longest = check_bags(bagged.offsets, bagged.ids.shape[0])
        if action != READ:
            self._clock.note_lookup()
        return self._find_rows(bagged, action, for_backward)

    def add_up(self, gradients: list[RowGradient]) -> RowGradient:
        """The sum of some lookups' gradients, in the table's present row numbers."""
        parts = [self._followed(gradient) for gradient in gradients]
        if len(parts) == 1:
            return parts[0]
        joined = RowGradient(
            torch.cat([part.fields for part in parts]),
            torch.cat([part.ids for part in parts]),
            torch.cat([part.rows for part in parts]),
            torch.cat([part.values for part in parts]),
            self.core.removals,
        )
        return self.backend.add_up(joined)

    def shown(self, gradient: Tensor) -> Tensor:
        """What the table's parameter gives as its `grad`."""
        return gradient

    def update(
        self,
        owner: object,
        gradient: RowGradient | None,
        seen_at: int,
        rule: GroupRule,
        lr_scales: Mapping[int, float],
    ) -> None:
        """Apply the owner's rule to the rows that have a gradient, at each field's own rate.

        Their IDs are marked as seen at the step `seen_at` or later.
        """
        core = self.backend.core
        self.optimizer_columns.before_step(core, owner)
        if gradient is not None:
            columns = {"weight": "weight", **self.optimizer_columns.claim(core, owner, rule.states)}
            for part, settings in by_rate(gradient, rule.settings, lr_scales):
                self.backend.update(rule.update, part, columns, settings)
            self.writes += 1
            # A row that changes must not look idle, to eviction or to `changes`.
            if seen_at < core.step - self._clock.is_late(owner):
                self.backend.refresh(gradient.fields, gradient.ids)

    def end_step(self, owner: object) -> None:
        if not self._clock.is_late(owner):
            self.backend.core.end_step(self.ranks)
        self._clock.note_step(owner)
        self._chain.note_training()
        self._log.clear()

    # Optimizers' state

    def export_state(self, owner: object, states: Mapping[str, State]) -> dict[str, Array]:
        """A copy of the owner's state by ID, or nothing if it has none yet."""
        self.check_whole()
        return self.optimizer_columns.export(self.core, owner, states)

    def check_state(self, states: Mapping[str, State], arrays: Mapping[str, Array]) -> None:
        """Raise unless `load_state` can take these arrays."""
        self.optimizer_columns.check(self.core, states, own_state(arrays, self.ranks))

    def load_state(
        self, owner: object, states: Mapping[str, State], arrays: Mapping[str, Array]
    ) -> None:
        self.optimizer_columns.load(self.core, owner, states, own_state(arrays, self.ranks))

    # The table as a whole

    def check_whole(self) -> None:
        """Raise unless a `state_dict` or a copy made here would hold the whole table."""

    def reserve(self, rows: int) -> None:
        """Make room for this many rows, which is kept through loads and moves."""
        self.core.keep_room(rows)
        self._reserved = rows

    def header(self) -> dict[str, int]:
        return {
            "num_fields": len(self.fields),
            "seed": self.core.seed,
            "step": self.core.step,
            "lookups": self.core.lookups,
            "counting": int(self.counting),
            "last_removal": max(self.ranks.gather("a save", self._removals.last_step(self.core))),
        }

    def blank(self, header: Mapping[str, int]) -> Table:
        """An empty table with this one's settings, for saved rows to be loaded into."""
        if header["num_fields"] != len(self.fields):
            raise ValueError(f"it has {header['num_fields']} fields, not {len(self.fields)}")
        if not 0 <= header["step"] <= MAX_COUNT or header["lookups"] < 0:
            raise ValueError("its step or number of lookups is out of range")
        blank = empty_table(
            self.dim,
            self.dtype,
            entry=self.core.entry,
            max_rows=self.core.max_rows,
            device_rows=self.core.device_rows,
            seed=header["seed"],
            init_std=self.core.init_std,
            folder=self.core.folder,
        )
        blank.step = header["step"]
        blank.lookups = header["lookups"]
        return blank

    def load(
        self, contents: Table, header: Mapping[str, int], owners: Collection[object] = ()
    ) -> None:
        """Replace all rows. `contents` has the state of these `owners`.

        Any other optimizer's is what it loaded just before, or else what each ID has now.
        """
        self.optimizer_columns.carry_over(self.core, contents, owners)
        if owners:
            # With its optimizers a run resumes. Any other load starts on data of its own.
            self.counting = bool(header["counting"])
            self.optimizer_columns.forget_early()
        else:
            self.optimizer_columns.move_to(contents)
        self._adopt(contents, self.backend.device)
        self._clock = StepClock()
        self._start_history(header["last_removal"])

    def move(self, device: torch.device) -> None:
        """Take the rows, counters and optimizers' state to another device."""
        self._adopt(self.backend.on_host(), device)

    def change_type(self, dtype: torch.dtype) -> None:
        contents = empty_table(self.dim, dtype, folder=self.core.folder)
        self._adopt(contents.fill_from(self.core, own_type=True), self.backend.device)

    def _find_rows(self, bagged: BaggedIds, action: int, for_backward: bool) -> Lookup:
        lookup = self.backend.start_lookup(bagged, self.padding_id)
        self._meet_index(lookup, bagged.ids, action, for_backward)
        return lookup

    def _meet_index(
        self, lookup: LocalLookup, ids: Tensor, action: int, for_backward: bool
    ) -> None:
        core = self.backend.core
        if not is_in_backward():
            lookup.count_into(self._usage.tally)
        self._log.find_rows(lookup, ids, core, action, for_backward)
        if action == ADMIT:
            # The keys that come from other ranks start with their ID.
            own_ids = ids if ids.dim() == 1 else ids[:, 0]
            self._removals.uncounted.note(own_ids, core.step, rows=core.rough_size)

    def _start_history(self, last_removal: int) -> None:
        """Take the present rows for the start. An ID last went at the step `last_removal`."""
        self._chain = DeltaChain()
        self._removals = ChangeLog(last_removal)
        self._usage = Usage(self.backend, self.fields)
        # A strong reference would make a cycle, and keep the rows until the collector runs.
        self.core.on_removal = functools.partial(TableStore._note_removal, weakref.proxy(self))

    def _note_removal(self, removed: Removed, core: BaseTable) -> None:
        self._removals.add(removed, core)
        self._usage.note_evicted(removed.row_fields, removed.row_counts)

    def _adopt(self, contents: Table, device: torch.device) -> None:
        old = self.core
        self.backend = backend_for(device, contents)
        self.core.succeed(old)
        self.core.keep_room(self._reserved)
        self._usage.move_to(self.backend)
        self._log.clear()

    def _followed(self, gradient: RowGradient) -> RowGradient:
        """The same gradient for the table as it is now, less the IDs that have left it."""
        removals = self.backend.core.removals
        if gradient.removals == removals:
            return gradient
        device = self.backend.device
        fields = gradient.fields.to(device)
        ids = gradient.ids.to(device)
        rows = self.backend.find(fields, ids)
        values = gradient.values.to(device, self.real)
        moved = RowGradient(fields, ids, rows, values, removals)
        return moved.only(rows >= 0)
