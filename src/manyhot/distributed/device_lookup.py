"""A lookup of a sharded table on a GPU. Keys, rows and gradients go from device to device."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from manyhot.distributed.route import LOOKUPS, Route
from manyhot.kernels.cpu.hashing import GOLDEN
from manyhot.kernels.cpu.index import PADDING
from manyhot.kernels.gpu.distinct import find_distinct
from manyhot.nn.device_lookup import DeviceLookup, bags_of, find_rows
from manyhot.nn.inputs import Request, signed_bits
from manyhot.nn.parameter import TableParameter
from manyhot.nn.placement import Unchanged
from manyhot.table.gpu.pages import Pages
from manyhot.table.gpu.pooling import Pooling
from manyhot.table.gpu.table import DeviceTable, Found

if TYPE_CHECKING:
    from manyhot.distributed.placement import Sharded

_GOLDEN, _FIRST, _SECOND = (
    signed_bits("a constant", x) for x in (int(GOLDEN), 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


class ShardedDeviceLookup(DeviceLookup):
    def __init__(
        self,
        placement: "Sharded",
        parameter: TableParameter,
        core: DeviceTable,
        request: Request,
        action: int,
        mode: str | None,
        weights: Tensor | None,
    ) -> None:
        table, ranks, bags = parameter.table, placement.ranks, bags_of(request)
        self._placement, self.unchanged = placement, Unchanged(table)
        self._distinct = distinct = find_distinct(bags.fields, request.ids, request.fields)
        count = int(distinct.in_use)
        fields, ids = distinct.fields[:count], distinct.ids[:count]
        owners = owners_of(fields, ids, ranks.size)
        if table.padding_id is not None:
            owners.masked_fill_(ids == table.padding_id, ranks.size)
        sent = owners.bincount(minlength=ranks.size)[: ranks.size].numpy(force=True)
        order = owners.argsort(stable=True)[: int(sent.sum())]
        self._route = Route(ranks, f"{LOOKUPS[action]} in {placement.name}", sent)
        keys = torch.stack([ids, distinct.starts[: count + 1].diff() << 32 | fields], 1)
        asked, details = self._route.there(keys[order]).T.contiguous()

        self._asked = find_distinct((details & 2**32 - 1).int(), asked, request.fields)
        repeats = torch.zeros_like(asked).index_add_(0, self._asked.inverse, details >> 32)
        self._own = find_rows(table, core, self._asked, action, repeats)
        rows = self._own.rows[self._asked.inverse]
        self._serving = Pooling(core, bags, rows, None, None, padded=False)
        fetched = self._route.back(self._serving.pool((len(rows), table.dim)))

        numbers, pages = torch.arange(len(order), device=ids.device), core.pages
        copies: Any = SimpleNamespace(pages=Pages(table.dim, pages.dtype, ids.device), removals=0)
        copies.pages.reserve(len(order))
        copies.pages.write(numbers, 0, fetched)
        places = torch.full_like(ids, PADDING).index_copy_(0, order, numbers)
        self._found = Found(fields, ids, places, count - len(order))
        padded = table.padding_id is not None
        self._pooling = Pooling(
            copies, bags, places[distinct.inverse], mode, weights, padded=padded
        )

    def backward(self, parameter: TableParameter, grad: Tensor) -> None:
        self._route.confirm(f"the backward of {self._placement.name}")
        merged = self._pooling.row_gradient(self._distinct, self._found, grad)
        by_owner = torch.empty_like(merged.values).index_copy_(0, merged.rows, merged.values)
        gradient = self._serving.row_gradient(self._asked, self._own, self._route.there(by_owner))
        gradient.values *= 1 / self._placement.ranks.size
        parameter.accumulate(gradient)


def owners_of(fields: Tensor, ids: Tensor, ranks: int) -> Tensor:
    """As `Ranks.owners`, in signed arithmetic, since torch has little of the unsigned."""
    bits = _mix((_mix(fields.long() ^ _GOLDEN) + _GOLDEN) ^ ids)
    return _shifted(bits, 32) * ranks >> 32


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 30)) * _FIRST
    x = (x ^ _shifted(x, 27)) * _SECOND
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    return x >> bits & (1 << 64 - bits) - 1
