"""The back end of a table on a GPU. Keys, rows and gradients never leave the device."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import NO_ROW
from manyhot.kernels.gpu import routing, sums
from manyhot.kernels.gpu.distinct import find_distinct
from manyhot.kernels.gpu.keys import Keys, Tally, listed
from manyhot.table.backend import BaggedIds, LocalLookup, RowGradient, Settings
from manyhot.table.cpu.table import Table
from manyhot.table.cpu.update import Update
from manyhot.table.gpu.gradient import DeferredGradient, Terms
from manyhot.table.gpu.lookup import GpuLookup
from manyhot.table.gpu.table import GpuTable
from manyhot.table.gpu.update import update_table

# The most numbers in a block of rows that is searched, and in its scores.
_NUMBERS_PER_BLOCK = 1 << 24
_FEWEST_ROWS = 256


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
        ids, rows = self.core.members(field)
        length = max(_NUMBERS_PER_BLOCK // max(queries.shape), _FEWEST_ROWS)
        best = queries.new_empty(len(queries), 0)
        best_ids = ids.new_empty(len(queries), 0)
        for start in range(0, len(rows), length):
            block = slice(start, start + length)
            scores = queries @ self.core.weights(rows[block]).to(queries.dtype).T
            scores, places = scores.topk(min(k, scores.shape[1]))
            scores = torch.cat([best, scores], 1)
            best, kept = scores.topk(min(k, scores.shape[1]))
            best_ids = torch.cat([best_ids, ids[block][places]], 1).gather(1, kept)
        return best, best_ids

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
        return GpuLookup(self.core, bagged, _keys_of(bagged, padding_id))

    def start_serving(self, keys: Tensor, received: Array, fields: Array) -> LocalLookup:
        asked_fields, ids, repeats = routing.split_keys(keys)
        bagged = BaggedIds(ids, (len(ids),), len(ids), fields=1, length=1)
        return GpuLookup(self.core, bagged, listed(asked_fields, ids), repeats)

    def add_up(self, gradient: RowGradient) -> RowGradient:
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


def _keys_of(bagged: BaggedIds, padding_id: int | None) -> Keys:
    numbers = None if bagged.numbers is None else _uploaded(bagged.numbers, bagged.ids.device)
    length = max(bagged.length, 1) if bagged.offsets is None else bagged.samples * bagged.fields
    stride = max(bagged.samples, 1) if bagged.by_field else 1
    return Keys(
        bagged.ids, None, bagged.offsets, length, stride, bagged.fields, numbers, padding_id
    )


# They are kept, since each upload would wait, and a captured graph may read them.
@functools.cache
def _uploaded(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=device)
