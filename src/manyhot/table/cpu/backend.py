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
from manyhot.table.cpu.search import Members, members_of, top_k
from manyhot.table.cpu.table import Table
from manyhot.table.cpu.update import NOISE, Update
from manyhot.table.halves import NOISE_LEVELS, noise_for, noise_salt


class Tally(NamedTuple):
    """The lookups and the hits of each of a table's fields."""

    fields: Array
    totals: Array


class CpuBackend:
    """A `Backend`."""

    device = torch.device("cpu")
    checks_offsets = True

    def __init__(self, core: Table) -> None:
        self.core = self.host_core = core
        self._searched: tuple[tuple[int, ...], Members] | None = None

    def on_host(self) -> Table:
        return self.core

    def ids(self, field: int) -> Tensor:
        pieces = [slots["id"] for slots in self.core.slots(admitted=True, field=field)]
        return from_numpy(np.sort(np.concatenate(pieces)))

    def top_k(self, queries: Tensor, k: int, field: int) -> tuple[Tensor, Tensor]:
        # Listing the rows takes as long as scoring them for one query, so the list is kept.
        version = field, self.core.removals, self.core.next_row
        if self._searched is None or self._searched[0] != version:
            self._searched = version, members_of(self.core, field)
        return top_k(self.core, self._searched[1], queries, k)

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

    def new_tally(self, fields: Array) -> Tally:
        return Tally(fields, np.zeros((len(fields), 2), np.int64))

    def read_tally(self, tally: Tally) -> Array:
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

    def add_up(self, gradient: RowGradient, fields: Array) -> RowGradient:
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
    """A `LocalLookup`. `_rows` has the place of each distinct ID in `_matrix`."""

    _distinct: DistinctIds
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
        self._positions: Positions | None = distinct
        self._padding_id = padding_id
        self._copies: Array | None = None
        self._tally: Tally | None = None

    @property
    def _matrix(self) -> Array:
        # The table's rows move as it grows, so they are asked for at each use.
        return self._core.weight_matrix if self._copies is None else self._copies

    def list_distinct(self) -> DistinctIds:
        if not isinstance(self._positions, DistinctIds):
            self._positions = find_distinct(self._ids, self._bags, cpu_threads(), self._spaces)
        self._distinct = self._positions
        return self._distinct

    def count_into(self, tally: Tally) -> None:
        self._tally = tally

    def find_rows(self, action: int, *, for_backward: bool) -> None:
        first_new = self._core.next_row
        self._meet_index(action, for_backward)
        if self._tally:
            self._count(first_new, self._tally)

    def _meet_index(self, action: int, for_backward: bool) -> None:
        if self._positions is None and action == READ and not for_backward:
            threads = cpu_threads()
            rows = self._core.find_each(
                self._ids, self._bags, self._spaces, self._padding_id, threads
            )
            self._positions = Positions(self._bags, self._spaces, len(self._ids), rows)
            return
        distinct = self.list_distinct()
        self._rows = self._core.look_up(
            distinct.fields,
            distinct.ids,
            distinct.repeats,
            action=action,
            padding_id=self._padding_id,
            threads=cpu_threads(),
        )

    def _count(self, first_new: int, tally: Tally) -> None:
        positions = self._positions
        assert positions is not None
        numbers, bounds = self._spaces
        if isinstance(positions, DistinctIds):
            runs = numbers[bounds[:-1]], positions.starts
            rows, repeats = self._rows, positions.repeats
        else:
            runs = numbers, field_starts(self._bags)
            rows, repeats = positions.inverse, None
        reading.tally(*runs, rows, repeats, first_new, *tally)

    def hide_rows(self, first: int) -> None:
        self._rows[self._rows >= first] = NO_ROW

    def pool(self, mode: str | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        matrix = self._matrix
        assert self._positions is not None
        self._pooling = CpuPooling(
            self._positions,
            self._rows if isinstance(self._positions, DistinctIds) else None,
            mode,
            None if weights is None else weights.numpy(),
            shape[-1],
            self._core.dtype,
            cpu_threads(),
        )
        return _as_weights(self._pooling.pool(matrix).reshape(shape), self._core)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return from_numpy(self._pooling.weight_gradient(self._matrix, self._as_matrix(grad)))

    def row_gradient(self, grad: Tensor) -> RowGradient:
        chosen, values = self._pooling.merge(self._as_matrix(grad))
        return RowGradient(
            from_numpy(self._distinct.fields[chosen]),
            from_numpy(self._distinct.ids[chosen]),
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
