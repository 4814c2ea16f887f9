"""A lookup of a table that lies on a GPU."""

import torch
from torch import Tensor

from manyhot.kernels.cpu.index import COUNT, NO_ROW, READ
from manyhot.kernels.gpu.distinct import Distinct, find_distinct
from manyhot.nn.inputs import Request
from manyhot.nn.parameter import TableParameter
from manyhot.nn.placement import Unchanged
from manyhot.nn.replay import is_replay
from manyhot.nn.table import EmbeddingTable
from manyhot.table.gpu.pooling import Bags, Pooling, even_bags, uneven_bags
from manyhot.table.gpu.table import DeviceTable, Found

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class DeviceLookup:
    """The counterpart of `HostLookup`."""

    def __init__(
        self,
        parameter: TableParameter,
        core: DeviceTable,
        request: Request,
        action: int,
        mode: str | None,
        weights: Tensor | None,
    ) -> None:
        table, ids, bags = parameter.table, request.ids, bags_of(request)
        self.unchanged = Unchanged(table)
        trains = parameter.requires_grad and torch.is_grad_enabled()
        if action == READ and not trains and not is_replay():
            rows = core.rows_of(bags.fields, ids, table.padding_id)
        else:
            self._distinct = find_distinct(bags.fields, ids, request.fields)
            self._found = find_rows(
                table, core, self._distinct, action, self._distinct.starts.diff()
            )
            rows = self._found.rows[self._distinct.inverse]
        self._pooling = Pooling(
            core, bags, rows, mode, weights, padded=table.padding_id is not None
        )

    def pool(self, shape: tuple[int, ...]) -> Tensor:
        return self._pooling.pool(shape)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return self._pooling.weight_gradient(grad)

    def backward(self, parameter: TableParameter, grad: Tensor) -> None:
        parameter.accumulate(self._pooling.row_gradient(self._distinct, self._found, grad))


def bags_of(request: Request) -> Bags:
    if request.offsets is None:
        return even_bags(request.samples, request.fields, request.length, request.ids.device)
    return uneven_bags(request.offsets, request.fields, len(request.ids))


def find_rows(
    table: EmbeddingTable, core: DeviceTable, distinct: Distinct, action: int, repeats: Tensor
) -> Found:
    """A lookup that activation checkpointing repeats finds what it found the first time."""
    found, size = core.look_up(distinct, repeats, action, table.padding_id), len(distinct.order)
    if is_replay():
        if (hidden := table.log.first_hidden_row(_fingerprint(size, found.ids))) is not None:
            shown = found.rows.masked_fill(found.rows >= hidden, NO_ROW)
            return found._replace(rows=shown, rowless=int((shown < 0).sum()))
    elif action == COUNT and core.entry is not None:
        table.log.add(_fingerprint(size, found.ids), len(core))
    return found


def _fingerprint(size: int, distinct_ids: Tensor) -> tuple[int, Tensor]:
    """The hash stays on the device until a replay compares it."""
    bits = distinct_ids * _ODD_MULTIPLIER
    return size, ((bits ^ (bits >> 32)) * _ODD_MULTIPLIER).sum()
