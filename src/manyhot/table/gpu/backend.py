"""The back end of a table on a GPU. Keys, rows and gradients never leave the device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import NO_ROW, PADDING, READ
from manyhot.kernels.gpu import embedding, reading, routing
from manyhot.kernels.gpu.distinct import find_distinct
from manyhot.kernels.gpu.grouping import narrowed
from manyhot.kernels.gpu.jit import constant
from manyhot.kernels.gpu.pooling import Pooled, Source
from manyhot.table.backend import BaggedIds, LocalLookup, RowGradient, weight_type
from manyhot.table.cpu.table import Table
from manyhot.table.cpu.update import NOISE, Update
from manyhot.table.gpu.bags import GpuBags, bags_of, single_ids, uploaded_fields
from manyhot.table.gpu.pooling import GpuPooling
from manyhot.table.gpu.search import top_k
from manyhot.table.gpu.table import GpuTable, Search
from manyhot.table.gpu.update import noise_rows, update_rows
from manyhot.table.halves import NOISE_LEVELS, noise_salt


class GpuBackend:
    """A `Backend`."""

    def __init__(self, device: torch.device, contents: Table) -> None:
        self.core = GpuTable(device).fill_from(contents)
        self.device = self.core.device

    def on_host(self) -> Table:
        return Table({"weight": 1}).fill_from(self.core)

    def ids(self, field: int) -> Tensor:
        ids, _ = self.core.members(field)
        return ids

    def top_k(self, queries: Tensor, k: int, field: int) -> tuple[Tensor, Tensor]:
        return top_k(self.core, queries, k, field)

    def find(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self.core.rows_of(fields, ids)

    def read(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self.core.weights(self.find(fields, ids))

    def counts(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self.core.counts(fields, ids)

    def write(self, fields: Tensor, ids: Tensor, weights: Tensor) -> None:
        if len(ids):
            distinct = find_distinct(fields, ids, int(fields.max()) + 1)
            rows = self.core.insert(distinct)
            last_places = distinct.order[distinct.starts[1 : len(rows) + 1] - 1]
            self.core.set_weights(rows, weights[last_places])
            self.core.mark_given(distinct.fields[: len(rows)], distinct.ids[: len(rows)])

    def refresh(self, fields: Tensor, ids: Tensor) -> None:
        self.core.refresh(fields, ids)

    def remove(self, fields: Tensor, ids: Tensor) -> None:
        self.core.remove_tensors(fields, ids)

    def start_lookup(self, bagged: BaggedIds, padding_id: int | None) -> LocalLookup:
        return GpuLookup(self.core, bagged.ids, bags_of(bagged), padding_id)

    def start_serving(self, keys: Tensor, received: Array, fields: Array) -> LocalLookup:
        asked_fields, ids, repeats = routing.split_keys(keys)
        bags = single_ids(asked_fields, int(fields[-1]) + 1)
        return GpuLookup(self.core, ids, bags, None, repeats)

    def add_up(self, gradient: RowGradient, fields: Array) -> RowGradient:
        # By ID and not by row, since row numbers may differ between runs.
        distinct = find_distinct(gradient.fields, gradient.ids, int(fields[-1]) + 1)
        count = int(distinct.in_use)
        starts = distinct.starts[: count + 1]
        sums = gradient.values.new_empty(count, gradient.values.shape[1])
        unpooled = Pooled(None, None)
        embedding.merge(gradient.values, None, None, unpooled, starts, distinct.order, sums)
        rows = gradient.rows[distinct.order[starts[:-1]]]
        return RowGradient(
            distinct.fields[:count], distinct.ids[:count], rows, sums, gradient.removals
        )

    def update(
        self,
        update: Update,
        gradient: RowGradient,
        columns: Mapping[str, str],
        settings: Mapping[str, float],
    ) -> None:
        core = self.core
        memory, unit, places = core.pages.source(gradient.rows)
        spans = {name: core.columns[column] for name, column in columns.items()}
        arrays = {name: (memory[span.start :], unit.value) for name, span in spans.items()}
        noise_starts = None
        if core.half:
            update = update.rounded_to(core.half)
            width = core.widths["weight"]
            arrays["weight"] = memory.view(weight_type(core)), 2 * unit.value
            arrays[NOISE] = noise_rows(width, self.device), width
            salted = gradient.ids ^ noise_salt(core.seed, core.step)
            noise_starts = routing.find_owners(gradient.fields, salted, NOISE_LEVELS)
        update_rows(update, arrays, places, gradient.values, settings, noise_starts)


class GpuLookup:
    """A `LocalLookup`. `_rows` has a row number for each of `ids`, or a place among the copies.

    With `repeats`, each ID stands for that many occurrences.
    """

    def __init__(
        self,
        core: GpuTable,
        ids: Tensor,
        bags: GpuBags,
        padding_id: int | None,
        repeats: Tensor | None = None,
    ) -> None:
        self._core = core
        self._ids = ids
        self._bags = bags
        self._padding_id = padding_id
        self._repeats = repeats
        self._copies: Tensor | None = None
        self._search: Search | None = None

    def find_rows(self, action: int, *, for_backward: bool) -> None:
        if action == READ and not for_backward:
            self._rows = self._core.rows_of(self._bags.fields, self._ids, self._padding_id)
            return
        distinct = self._distinct = find_distinct(
            self._bags.fields, self._ids, self._bags.field_count
        )
        if self._repeats is None:
            repeats = distinct.starts.diff()
        else:
            repeats = torch.zeros_like(self._ids).index_add_(0, distinct.inverse, self._repeats)
        self._search = self._core.search(distinct, repeats, action, self._padding_id)

    def finish(self) -> None:
        if self._search is not None:
            self._use_rows(*self._core.finish(self._search))
            self._search = None

    def tally(self, first_new: int, fields: Array, totals: Tensor) -> None:
        known = uploaded_fields(tuple(fields.tolist()), totals.device)
        if self._search is None:
            rows, inverse = self._rows, None
        else:
            rows, inverse = self._search.rows, self._distinct.inverse
        reading.tally(self._bags.fields, rows, inverse, self._repeats, first_new, known, totals)

    def hide_rows(self, first: int) -> None:
        self.finish()
        shown = self._distinct_rows.masked_fill(self._distinct_rows >= first, NO_ROW)
        self._use_rows(shown, int((shown < 0).sum()))

    def pool(self, mode: str | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        if self._search is not None and not self._core.is_growing:
            # Probably no ID is new. The device can then pool while the host waits to learn that.
            self._rows = self._search.rows[self._distinct.inverse]
            out = self._pool(mode, weights, shape)
            self._distinct_rows, self._rowless = self._core.finish(self._search)
            self._search = None
            if not self._core.is_growing:
                return out
            self._use_rows(self._distinct_rows, self._rowless)
        self.finish()
        return self._pool(mode, weights, shape)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return self._pooling.weight_gradient(self._source(), grad)

    def row_gradient(self, grad: Tensor) -> RowGradient:
        rows = self._distinct_rows
        count = len(rows)
        gradient = RowGradient(
            self._distinct.fields[:count],
            self._distinct.ids[:count],
            rows,
            self._pooling.merge(grad, self._distinct, count),
            self._core.removals,
        )
        if not self._rowless:
            return gradient
        # Told the size, this need not wait for the device.
        return gradient.take(torch.nonzero_static(rows >= 0, size=count - self._rowless).flatten())

    def lacks_rows(self) -> bool:
        return bool(self._rowless and (self._distinct_rows == NO_ROW).any())

    def keys_by_owner(self, ranks: int) -> tuple[Tensor, Array]:
        distinct = self._distinct = find_distinct(
            self._bags.fields, self._ids, self._bags.field_count
        )
        # Under ranks beyond the last, the padding ID and the unset places sort to the end.
        owners = routing.find_owners(distinct.fields, distinct.ids, ranks)
        if self._padding_id is not None:
            owners.masked_fill_(distinct.ids == self._padding_id, ranks)
        numbers = torch.arange(len(owners), device=owners.device)
        owners.masked_fill_(numbers >= distinct.in_use, ranks + 1)
        owners, order = narrowed(owners, ranks + 2).sort(stable=True)
        every_owner = torch.arange(ranks + 1, dtype=owners.dtype, device=owners.device)
        *ends, count = torch.searchsorted(owners, every_owner, right=True).tolist()
        order = order[: ends[-1]]
        places = numbers.new_full((count,), PADDING).index_copy_(0, order, numbers[: len(order)])
        self._use_rows(places, count - len(order))
        keys = routing.join_keys(distinct.fields, distinct.ids, distinct.starts.diff())
        return keys[order], np.diff(ends, prepend=0)

    def use_copies(self, copies: Tensor) -> None:
        self._copies = copies

    def copies_gradient(self, grad: Tensor) -> Tensor:
        gradient = self.row_gradient(grad)
        return torch.empty_like(gradient.values).index_copy_(0, gradient.rows, gradient.values)

    def _pool(self, mode: str | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        padding = None if self._padding_id is None or mode is None else self._rows == PADDING
        self._pooling = GpuPooling(self._bags, mode, weights, padding, self._core.pages.dtype)
        return self._pooling.pool(self._source(), shape)

    def _use_rows(self, distinct_rows: Tensor, rowless: int) -> None:
        """Take a row for each distinct ID. `rowless` of them are negative."""
        self._distinct_rows = distinct_rows
        self._rowless = rowless
        self._rows = distinct_rows[self._distinct.inverse]

    def _source(self) -> Source:
        if self._copies is None:
            return self._core.weight_source(self._rows)
        return Source(self._copies, constant(self._copies.shape[1]), self._rows)
