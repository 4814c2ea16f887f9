"""The back end of a table on a GPU. Keys, rows and gradients never leave the device."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import NO_ROW
from manyhot.kernels.gpu import routing, sums
from manyhot.kernels.gpu.distinct import find_distinct
from manyhot.kernels.gpu.keys import Tally, listed
from manyhot.table.backend import BaggedIds, LocalLookup, RowGradient, Settings
from manyhot.table.cpu.table import Table
from manyhot.table.cpu.update import Update
from manyhot.table.gpu.bags import keys_of
from manyhot.table.gpu.gradient import DeferredGradient, Terms
from manyhot.table.gpu.lookup import GpuLookup
from manyhot.table.gpu.search import top_k
from manyhot.table.gpu.table import GpuTable
from manyhot.table.gpu.update import update_table


class GpuBackend:
    """A `Backend`."""

    checks_offsets = False
    host_core = None

    def __init__(self, device: torch.device, contents: Table) -> None:
        self.core = GpuTable(device).fill_from(contents)
        self.core.place_frequent_rows()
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
        # Backwards, the first occurrence of an ID is the one that stays.
        distinct = find_distinct(listed(fields.flip(0), ids.flip(0)))
        rows = self.core.insert(distinct)
        leaders = (rows >= 0).nonzero().flatten()
        self.core.set_weights(rows[leaders], weights[len(ids) - 1 - leaders])
        self.core.mark_given(distinct.fields[leaders], distinct.ids[leaders])

    def refresh(self, fields: Tensor, ids: Tensor) -> None:
        self.core.refresh(find_distinct(listed(fields, ids)))

    def remove(self, fields: Tensor, ids: Tensor) -> None:
        self.core.remove_tensors(fields, ids)

    def new_tally(self, fields: Array) -> Tally:
        with torch.inference_mode(False):
            return Tally.new(torch.tensor(fields, device=self.device))

    def read_tally(self, tally: Tally) -> Array:
        misses, hits = tally.counts.sum(0).numpy(force=True)
        return np.stack([misses + hits, hits], 1)

    def start_lookup(self, bagged: BaggedIds, padding_id: int | None) -> LocalLookup:
        return GpuLookup(self.core, bagged, keys_of(bagged, padding_id))

    def start_serving(self, keys: Tensor, received: Array, fields: Array) -> LocalLookup:
        asked_fields, ids, repeats = routing.split_keys(keys)
        bagged = BaggedIds(ids, (len(ids),), len(ids), fields=1, length=1)
        return GpuLookup(self.core, bagged, listed(asked_fields, ids), repeats)

    def add_up(self, gradient: RowGradient, fields: Array) -> RowGradient:
        # This is the backward of a lookup whose IDs are row numbers.
        distinct = find_distinct(listed(None, gradient.rows, padding_id=NO_ROW))
        rows = gradient.rows.masked_fill(distinct.counts == 0, NO_ROW)
        groups = sums.group(distinct)
        shares = sums.Shares(gradient.values)
        terms = Terms(gradient.fields, gradient.ids, rows, groups, shares, rows, None)
        return DeferredGradient(terms, gradient.values.dtype, gradient.removals)

    def update(
        self, update: Update, gradient: RowGradient, columns: Mapping[str, str], settings: Settings
    ) -> None:
        update_table(self.core, update, gradient, columns, settings)
