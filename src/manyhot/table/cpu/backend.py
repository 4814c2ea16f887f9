"""The back end of a table in the host's memory: tensors in and out, NumPy and Numba between."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy

from manyhot.arrays import Array
from manyhot.kernels.cpu import reading, routing
from manyhot.kernels.cpu.distinct import Bags, Spaces
from manyhot.kernels.cpu.index import NO_ROW, READ, padding_array
from manyhot.kernels.devices import cpu_threads
from manyhot.table.backend import HALVES, BaggedIds, LocalLookup, RowGradient, weight_type
from manyhot.table.cpu.bags import (
    DistinctIds,
    Positions,
    even_bags,
    field_starts,
    find_distinct,
    spaces_of,
    uneven_bags,
)
from manyhot.table.cpu.pooling import CpuPooling
from manyhot.table.cpu.search import top_k
from manyhot.table.cpu.table import Table
from manyhot.table.cpu.update import NOISE, Update
from manyhot.table.halves import NOISE_LEVELS, noise_for, noise_salt


class CpuTally(NamedTuple):
    """The lookups and the hits of each of a table's fields."""

    fields: Array
    totals: Array


class CpuBackend:
    """A `Backend`."""

    device = torch.device("cpu")
    checks_offsets = True

    def __init__(self, core: Table) -> None:
        self.core = self.host_core = core
        self._searched: tuple[tuple[int, ...], tuple[Array, Array]] | None = None

    def on_host(self) -> Table:
        return self.core

    def ids(self, field: int) -> Tensor:
        pieces = [slots["id"] for slots in self.core.slots(admitted=True, field=field)]
        return from_numpy(np.sort(np.concatenate(pieces)))

    def top_k(self, queries: Tensor, k: int, field: int) -> tuple[Tensor, Tensor]:
        # Listing the rows takes as long as scoring them for one query, so the list is kept.
        version = field, self.core.removals, self.core.next_row
        if self._searched is None or self._searched[0] != version:
            self._searched = version, self.core.members(field)
        _, (members, ids_by_row) = self._searched
        return top_k(self.core, members, ids_by_row, queries, k)

    def find(self, fields: Tensor, ids: Tensor) -> Tensor:
        return from_numpy(self.core.find(fields.numpy(), ids.numpy()))

    def read(self, fields: Tensor, ids: Tensor) -> Tensor:
        rows = self.core.find(fields.numpy(), ids.numpy())
        weights = self.core.weight_matrix[rows.clip(0), : self.core.widths["weight"]]
        weights[rows < 0] = 0
        return _as_weights(np.ascontiguousarray(weights), self.core)

    def counts(self, fields: Tensor, ids: Tensor) -> Tensor:
        return from_numpy(self.core.counts(fields.numpy(), ids.numpy()))

    def write(self, fields: Tensor, ids: Tensor, weights: Tensor) -> None:
        rows = self.core.insert(fields.numpy(), ids.numpy())
        self.core.write(rows, "weight", weights.numpy())
        self.core.mark_given(fields.numpy(), ids.numpy())

    def refresh(self, fields: Tensor, ids: Tensor) -> None:
        self.core.refresh(fields.numpy(), ids.numpy())

    def remove(self, fields: Tensor, ids: Tensor) -> None:
        self.core.remove(fields.numpy(), ids.numpy())

    def new_tally(self, fields: Array) -> CpuTally:
        return CpuTally(fields, np.zeros((len(fields), 2), np.int64))

    def read_tally(self, tally: CpuTally) -> Array:
        return tally.totals

    def start_lookup(self, bagged: BaggedIds, padding_id: int | None) -> LocalLookup:
        ids = bagged.ids.numpy()
        if distinct := bagged.distinct:
            return CpuLookup(self.core, ids, distinct.bags, distinct.spaces, padding_id, distinct)
        if bagged.offsets is None:
            bags = even_bags(bagged.samples, bagged.fields, bagged.length, by_field=bagged.by_field)
        else:
            bags = uneven_bags(
                bagged.offsets.numpy(), bagged.fields, len(ids), by_field=bagged.by_field
            )
        spaces = spaces_of(bagged.numbers or range(bagged.fields))
        return CpuLookup(self.core, ids, bags, spaces, padding_id)

    def start_serving(self, keys: Tensor, received: Array, fields: Array) -> LocalLookup:
        # Each rank is a sample, with a bag for each field.
        asked = keys.numpy().reshape(-1).view(routing.KEY)
        senders = np.arange(len(received)).repeat(received)
        bag_numbers = senders * len(fields) + fields.searchsorted(asked["field"])
        lengths = np.bincount(bag_numbers, minlength=len(received) * len(fields))
        bags = uneven_bags(np.append(0, lengths.cumsum()), len(fields), len(asked))
        spaces = spaces_of(tuple(fields.tolist()))
        lookup = CpuLookup(self.core, np.ascontiguousarray(asked["id"]), bags, spaces, None)
        distinct = lookup.list_distinct()
        distinct.repeats.fill(0)
        routing.add_repeats(bags, distinct.inverse, asked, distinct.repeats)
        return lookup

    def add_up(self, gradient: RowGradient) -> RowGradient:
        # This is the backward of a lookup whose IDs are row numbers.
        threads = cpu_threads()
        rows = gradient.rows.numpy()
        values = gradient.values.numpy()
        distinct = find_distinct(rows, even_bags(1, 1, len(rows)), threads)
        width = values.shape[1]
        pooling = CpuPooling(distinct, distinct.ids, None, None, width, values.dtype, threads)
        _, sums = pooling.merge(values)
        examples = np.empty(len(sums), np.int64)
        examples[distinct.inverse[: len(rows)]] = np.arange(len(rows))
        return RowGradient(
            from_numpy(gradient.fields.numpy()[examples]),
            from_numpy(gradient.ids.numpy()[examples]),
            from_numpy(distinct.ids),
            from_numpy(sums),
            gradient.removals,
        )

    def update(
        self,
        update: Update,
        gradient: RowGradient,
        columns: Mapping[str, str],
        settings: Mapping[str, float],
    ) -> None:
        self._searched = None
        core = self.core
        places = {name: (core.rows, core.columns[x].start) for name, x in columns.items()}
        noise_starts = None
        if core.half:
            update = update.rounded_to(core.half)
            places["weight"] = core.weight_matrix, 0
            places[NOISE] = noise_for(core.widths["weight"]), 0
            salted = gradient.ids.numpy() ^ noise_salt(core.seed, core.step)
            noise_starts = np.empty(len(salted), np.int64)
            routing.find_owners(gradient.fields.numpy(), salted, NOISE_LEVELS, noise_starts)
        rows = gradient.rows.numpy()
        grads = gradient.values.numpy()
        update.run(rows, grads, places, settings, cpu_threads(), noise_starts=noise_starts)


class CpuLookup:
    """A `LocalLookup`. `_rows` has the place in `_matrix` of each distinct ID.

    A lookup that only reads has no need to list those, and has one for each position instead.
    """

    _rows: Array

    def __init__(
        self,
        core: Table,
        ids: Array,
        bags: Bags,
        spaces: Spaces,
        padding_id: int | None,
        distinct: DistinctIds | None = None,
    ) -> None:
        self._core = core
        self._ids = ids
        self._bags = bags
        self._spaces = spaces
        self._listed = distinct
        self._padding_id = padding_id
        self._copies: Array | None = None
        self._tally: CpuTally | None = None

    @property
    def _matrix(self) -> Array:
        # The table's rows move as it grows, so they are asked for at each use.
        return self._core.weight_matrix if self._copies is None else self._copies

    def list_distinct(self) -> DistinctIds:
        if self._listed is None:
            self._listed = find_distinct(self._ids, self._bags, cpu_threads(), self._spaces)
        return self._listed

    def count_into(self, tally: CpuTally) -> None:
        self._tally = tally

    def find_rows(self, action: int, *, for_backward: bool) -> None:
        core = self._core
        first_new = core.next_row
        numbers, bounds = self._spaces
        threads = cpu_threads()
        if self._listed is None and action == READ and not for_backward:
            rows = core.find_each(self._ids, self._bags, self._spaces, self._padding_id, threads)
            if self._tally:
                starts = field_starts(self._bags)
                reading.tally(numbers, starts, rows, None, first_new, *self._tally)
        else:
            distinct = self.list_distinct()
            fields, ids, repeats = distinct.fields, distinct.ids, distinct.repeats
            rows = core.look_up(
                fields, ids, repeats, action=action, padding_id=self._padding_id, threads=threads
            )
            if self._tally:
                looked_up = numbers[bounds[:-1]]
                reading.tally(looked_up, distinct.starts, rows, repeats, first_new, *self._tally)
        self._rows = rows

    def hide_rows(self, first: int) -> None:
        self._rows[self._rows >= first] = NO_ROW

    def pool(self, mode: str | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        self._pooling = CpuPooling(
            self._listed or Positions(self._bags, self._spaces, len(self._ids), self._rows),
            self._rows if self._listed else None,
            mode,
            None if weights is None else weights.numpy(),
            shape[-1],
            self._core.dtype,
            cpu_threads(),
        )
        return _as_weights(self._pooling.pool(self._matrix).reshape(shape), self._core)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return from_numpy(self._pooling.weight_gradient(self._matrix, self._as_matrix(grad)))

    def row_gradient(self, grad: Tensor) -> RowGradient:
        chosen, values = self._pooling.merge(self._as_matrix(grad))
        distinct = self.list_distinct()
        return RowGradient(
            from_numpy(distinct.fields[chosen]),
            from_numpy(distinct.ids[chosen]),
            from_numpy(self._rows[chosen]),
            from_numpy(values),
            self._core.removals,
        )

    def lacks_rows(self) -> bool:
        return bool((self._rows == NO_ROW).any())

    def keys_by_owner(self, ranks: int) -> tuple[Tensor, Array]:
        distinct = self.list_distinct()
        self._rows = np.empty(len(distinct.ids), np.int64)
        keys = np.empty(len(distinct.ids), routing.KEY)
        ends = np.zeros(ranks, np.int64)
        padding = padding_array(self._padding_id)
        routing.sort_by_owner(
            distinct.fields, distinct.ids, distinct.repeats, padding, ends, self._rows, keys
        )
        words = keys[: ends[-1]].view(np.int64).reshape(-1, 2)
        return from_numpy(words), np.diff(ends, prepend=0)

    def use_copies(self, copies: Tensor) -> None:
        self._copies = _as_stored(copies)

    def copies_gradient(self, grad: Tensor) -> Tensor:
        return from_numpy(self._pooling.matrix_gradient(self._as_matrix(grad), len(self._matrix)))

    @staticmethod
    def _as_matrix(grad: Tensor) -> Array:
        return _as_stored(grad).reshape(-1, grad.shape[-1])


def _as_weights(stored: Array, table: Table) -> Tensor:
    tensor = from_numpy(stored)
    return tensor if table.half is None else tensor.view(weight_type(table))


def _as_stored(tensor: Tensor) -> Array:
    half = HALVES.get(tensor.dtype)
    if half is None:
        return tensor.numpy(force=True)
    return tensor.view(torch.int16).numpy().view(half.stored)
