"""One lookup of a table on a GPU, from its IDs to their gradient."""

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import NO_ROW, PADDING, READ
from manyhot.kernels.devices import is_capturing
from manyhot.kernels.gpu import routing, sums
from manyhot.kernels.gpu.distinct import find_distinct
from manyhot.kernels.gpu.grouping import narrowed
from manyhot.kernels.gpu.jit import constant
from manyhot.kernels.gpu.keys import Keys, Tally, with_bags
from manyhot.kernels.gpu.pooling import RowSource
from manyhot.table.backend import BaggedIds, RowGradient
from manyhot.table.gpu.gradient import DeferredGradient, Terms
from manyhot.table.gpu.pooling import GpuPooling
from manyhot.table.gpu.streams import Branch
from manyhot.table.gpu.table import GpuTable


class GpuLookup:
    """A `LocalLookup`. With `repeats`, each ID stands for that many occurrences.

    `_rows` has a row number at each leader, or a place among the copies. `_places` says where the
    row of each position lies.
    """

    def __init__(
        self, core: GpuTable, bagged: BaggedIds, keys: Keys, repeats: Tensor | None = None
    ) -> None:
        self._core = core
        self._bagged = bagged
        self._keys = keys
        self._repeats = repeats
        self._paging = core.pages.paging
        self._tally: Tally | None = None
        self._rows: Tensor | None = None
        self._copies: Tensor | None = None
        self._groups: sums.Groups | None = None
        self._for_backward = False
        self._branch: Branch | None = None

    def count_into(self, tally: Tally) -> None:
        self._tally = tally

    def find_rows(self, action: int, *, for_backward: bool) -> None:
        core = self._core
        if action == READ and not for_backward and self._repeats is None:
            self._places = core.places_of(self._keys, self._tally)
            return
        self._find_distinct()
        distinct = self._distinct
        repeats = distinct.counts
        if self._repeats is not None:
            repeats = torch.zeros_like(distinct.ids)
            repeats.index_add_(0, distinct.leaders.long(), self._repeats)
        self._for_backward = for_backward
        # Outside a graph, sorting beside the pooling costs the host more than it saves the GPU.
        if for_backward and repeats.is_cuda and is_capturing(core.device):
            self._branch = Branch(core.device)
        self._rows, self._places = core.look_up(distinct, repeats, action, self._tally)

    def hide_rows(self, first: int) -> None:
        assert self._rows is not None
        self._rows = self._rows.masked_fill(self._rows >= first, NO_ROW)
        self._locate()

    def pool(self, mode: str | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        self._pooling = GpuPooling(self._bagged, mode, weights)
        has_padding = self._keys.padding_id is not None
        out = self._pooling.pool(self._source(), shape, has_padding=has_padding)
        if self._branch:
            self._branch.run(self._grouped)
        elif self._for_backward:
            # Its counters are cleared with the lookup, so a graph must have both or neither.
            self._grouped()
        return out

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return self._pooling.weight_gradient(self._source(), grad)

    def row_gradient(self, grad: Tensor) -> RowGradient:
        assert self._rows is not None
        fields, ids, *_ = self._distinct
        shares = self._pooling.shares(grad, self._keys.bags)
        terms = Terms(fields, ids, self._rows, self._grouped(), shares, self._places, self._paging)
        return DeferredGradient(terms, self._core.pages.dtype, self._core.removals)

    def lacks_rows(self) -> bool:
        return not is_capturing(self._core.device) and bool((self._places == NO_ROW).any())

    def keys_by_owner(self, ranks: int) -> tuple[Tensor, Array]:
        self._find_distinct()
        fields, ids, _, counts, _ = self._distinct
        # Under a rank beyond the last, all positions but the leaders sort to the end.
        owners = routing.find_owners(fields, ids, ranks).masked_fill_(counts == 0, ranks)
        owners, order = narrowed(owners, ranks + 1).sort(stable=True)
        every_owner = torch.arange(ranks, dtype=owners.dtype, device=owners.device)
        ends = torch.searchsorted(owners, every_owner, right=True).tolist()
        order = order[: ends[-1]]
        numbers = torch.arange(len(order), device=order.device)
        self._rows = torch.full_like(ids, NO_ROW).index_copy_(0, order, numbers)
        self._places = self._distinct.spread(self._rows, PADDING)
        keys = routing.join_keys(fields[order], ids[order], counts[order].long())
        return keys, np.diff(ends, prepend=0)

    def use_copies(self, copies: Tensor) -> None:
        self._copies = copies

    def copies_gradient(self, grad: Tensor) -> Tensor:
        assert self._copies is not None and self._rows is not None
        out = torch.empty_like(self._copies, dtype=self._core.pages.dtype)
        shares = self._pooling.shares(grad, self._keys.bags)
        sums.add_into(self._grouped(), shares, self._rows, out)
        return out

    def _find_distinct(self) -> None:
        self._keys = with_bags(self._keys)
        self._distinct = find_distinct(self._keys)

    def _grouped(self) -> sums.Groups:
        if self._groups is None:
            self._groups = sums.group(self._distinct)
        return self._groups

    def _locate(self) -> None:
        assert self._rows is not None
        self._places = self._distinct.spread(self._core.pages.locate(self._rows), PADDING)
        self._paging = self._core.pages.paging

    def _source(self) -> RowSource:
        if self._copies is not None:
            return RowSource(self._copies, constant(self._copies.shape[1]), self._places)
        if self._paging is not self._core.pages.paging:
            # An optimizer has added its state, and with that the rows have moved.
            if self._rows is None:
                raise RuntimeError("the table changed between a lookup and its backward")
            self._locate()
        return self._core.weight_source(self._places)
