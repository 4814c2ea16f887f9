"""A lookup of a sharded table: distinct IDs go to their owners, rows come back, gradients go."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.distributed.gradients import ShardGradient
from manyhot.distributed.ranks import GlooRanks
from manyhot.distributed.replicas import Replicas
from manyhot.distributed.route import LOOKUPS, Route
from manyhot.kernels.cpu import routing
from manyhot.nn.parameter import TableParameter
from manyhot.nn.placement import Found, Placement
from manyhot.nn.table import EmbeddingTable
from manyhot.table.base import BaseTable
from manyhot.table.cpu.batch import Batch, find_distinct, uneven_bags
from manyhot.table.cpu.pooling import Pooling


class Sharded(Placement):
    """Each ID's row is on one rank. `name` tells this table from others in errors."""

    ranks: GlooRanks

    def __init__(self, ranks: GlooRanks, name: str, replicas: Replicas) -> None:
        self.ranks, self.name, self._replicas = ranks, name, replicas

    def find(self, table: EmbeddingTable, batch: Batch, action: int, threads: int) -> Found:
        places, ends = np.empty(len(batch.ids), np.int64), np.zeros(self.ranks.size, np.int64)
        keys = np.empty(len(batch.ids), routing.KEY)
        padding = np.array([] if table.padding_id is None else [table.padding_id], np.int64)
        routing.sort_by_owner(batch.fields, batch.ids, batch.repeats, padding, ends, places, keys)
        route = Route(self.ranks, f"{LOOKUPS[action]} in {self.name}", np.diff(ends, prepend=0))
        asked = _merge_requests(route.there(keys[: ends[-1]]), route, batch.bags.fields, threads)

        own = super().find(table, asked, action, threads)
        serving = Pooling(asked, own.rows, None, None, table.dim, own.matrix.dtype, threads)
        return _Fetched(self, places, route.back(serving.pool(own.matrix)), route, own, serving)

    def device_lookup(self, *terms: Any) -> Any:
        from manyhot.distributed.device_lookup import ShardedDeviceLookup  # This imports Triton.

        return ShardedDeviceLookup(self, *terms)

    def to_owners(self, fields: Tensor, ids: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        route, order = self._route(f"a change to {self.name}", fields, ids)
        return tuple(route.there(array[order]) for array in (fields, ids, *values))

    def ask_owners(
        self, fields: Tensor, ids: Tensor, answer: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        route, order = self._route(f"{answer.__name__.strip('_')} in {self.name}", fields, ids)
        answers = route.back(answer(route.there(fields[order]), route.there(ids[order])))
        return torch.empty_like(answers).index_copy_(0, order, answers)

    def end_step(self, core: BaseTable) -> None:
        self._replicas.check_averaged()
        super().end_step(core)

    def show(self, grad: Tensor) -> Tensor:
        return grad.as_subclass(ShardGradient)

    def check_whole(self) -> None:
        raise RuntimeError(
            f"{self.name} is sharded, so a state_dict or a copy would hold only this rank's rows; "
            "call mh.save and mh.load on every rank"
        )

    def _route(self, occasion: str, fields: Tensor, ids: Tensor) -> tuple[Route, Tensor]:
        owners = self.ranks.owners(fields.numpy(force=True), ids.numpy(force=True))
        route = Route(self.ranks, occasion, np.bincount(owners, minlength=self.ranks.size))
        return route, torch.from_numpy(owners.argsort(kind="stable")).to(ids.device)


class _Fetched(Found):
    """Copies of the rows that this rank asked for, and how it served what the others asked."""

    def __init__(
        self,
        placement: Sharded,
        places: Array,
        copies: Array,
        route: Route,
        own: Found,
        serving: Pooling,
    ) -> None:
        super().__init__(own.table, places)
        self._placement, self._copies, self._route = placement, copies, route
        self._own, self._serving = own, serving

    @property
    def matrix(self) -> Array:
        return self._copies

    def backward(self, parameter: TableParameter, pooling: Pooling, grad: Array) -> None:
        self._route.confirm(f"the backward of {self._placement.name}")
        arrived = self._route.there(pooling.matrix_gradient(grad, len(self._copies)))
        gradient = self._own.row_gradient(self._serving, arrived)
        gradient.values *= 1 / self._placement.ranks.size
        parameter.accumulate(gradient)


def _merge_requests(keys: Array, route: Route, fields: int, threads: int) -> Batch:
    """What all ranks ask of this one, as one batch in which each rank is a sample."""
    first_bags = np.arange(len(route.received)) * fields
    lengths = np.bincount(
        first_bags.repeat(route.received) + keys["field"], minlength=len(first_bags) * fields
    )
    bags = uneven_bags(np.append(0, lengths.cumsum()), fields, len(keys))
    batch = find_distinct(np.ascontiguousarray(keys["id"]), bags, threads)
    batch.repeats.fill(0)
    routing.add_repeats(bags, batch.inverse, keys, batch.repeats)
    return batch
