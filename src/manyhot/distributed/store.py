"""A sharded table: distinct IDs go to their owners, rows come back, and gradients go."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.distributed.gradients import ShardGradient
from manyhot.distributed.ranks import GlooRanks
from manyhot.distributed.replicas import Replicas
from manyhot.kernels.cpu.index import ADMIT, COUNT, READ, REFRESH
from manyhot.nn.store import TableStore
from manyhot.table.backend import BaggedIds, LocalLookup, Lookup, RowGradient
from manyhot.table.base import BaseTable
from manyhot.table.cpu.table import Table

_LOOKUP_NAMES = {
    READ: "an evaluating lookup",
    ADMIT: "an uncounted lookup",
    REFRESH: "a lookup with counting off",
    COUNT: "a lookup",
}


class Route:
    """The way of one lookup's IDs to their owners, which rows and gradients then follow.

    It counts the IDs that are `sent` from this rank to each, and those `received` from each.
    """

    def __init__(self, ranks: GlooRanks, occasion: str, sent: Array) -> None:
        self._ranks = ranks
        self.sent = sent
        self.received = ranks.announce(occasion, sent)

    @staticmethod
    def to_owners(ranks: GlooRanks, occasion: str, owners: Array) -> tuple["Route", Array]:
        """The route of IDs with these owners, and the order in which they must take it."""
        route = Route(ranks, occasion, np.bincount(owners, minlength=ranks.size))
        return route, owners.argsort(kind="stable")

    def confirm(self, occasion: str) -> None:
        """Raise unless all ranks are about to take this route again."""
        self._ranks.announce(occasion, self.sent)

    def there(self, values: Tensor) -> Tensor:
        return self._ranks.all_to_all_tensors(values, self.sent, self.received)

    def back(self, values: Tensor) -> Tensor:
        return self._ranks.all_to_all_tensors(values, self.received, self.sent)


class ShardedStore(TableStore):
    """A table whose IDs each have their row on one rank. `name` tells it from others in errors.

    Every rank makes the same calls on it. It starts as its share of rank 0's `whole` table.
    """

    ranks: GlooRanks

    def __init__(
        self, whole: TableStore, ranks: GlooRanks, name: str, replicas: Replicas | None
    ) -> None:
        sizes = [len(whole.core), whole.core.waiting]
        header, (rows, waiting) = ranks.gather("shard", [whole.header(), sizes])[0]
        share = whole.blank(header)
        share.reserve(rows // ranks.size, waiting // ranks.size)
        _deal_out(whole.core, share, ranks)
        # Lookups and gradients from before must see that their rows have gone.
        share.removals = whole.core.removals + 1
        super().__init__(share, whole.backend.device, whole.fields, whole.padding_id)
        self.counting = bool(header["counting"])
        self._start_history(header["last_removal"])
        self.ranks = ranks
        self._name = name
        self._replicas = replicas

    def find(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self._ask_owners("find", super().find, fields, ids)

    def read(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self._ask_owners("read", super().read, fields, ids)

    def counts(self, fields: Tensor, ids: Tensor) -> Tensor:
        return self._ask_owners("a count", super().counts, fields, ids)

    def write(self, fields: Tensor, ids: Tensor, weights: Tensor) -> None:
        route, order = self._route("a write", fields, ids)
        super().write(*(route.there(x[order]) for x in (fields, ids, weights)))

    def remove(self, fields: Tensor, ids: Tensor) -> None:
        route, order = self._route("a removal", fields, ids)
        super().remove(route.there(fields[order]), route.there(ids[order]))

    def top_k(self, queries: Tensor, k: int, field: int) -> tuple[Tensor, Tensor]:
        """Every rank answers all queries from its own rows, and the asking rank merges those."""
        size = self.ranks.size
        route = Route(self.ranks, f"a search in {self._name}", np.full(size, len(queries)))
        wishes, rows = zip(
            *self.ranks.gather("a search", [k, self.core.size(field, admitted=True)]), strict=True
        )
        width = min(max(wishes), max(rows))
        scores, ids = super().top_k(route.there(queries.repeat(size, 1)), max(wishes), field)
        padding = 0, width - scores.shape[1]
        answers = []
        for answer in (scores, ids):
            by_rank = route.back(torch.nn.functional.pad(answer, padding)).view(
                size, len(queries), width
            )
            answers.append(
                torch.cat([x[:, :held] for x, held in zip(by_rank, rows, strict=True)], 1)
            )
        scores, ids = answers
        best, places = scores.topk(min(k, scores.shape[1]))
        return best, ids.gather(1, places)

    def _find_rows(self, bagged: BaggedIds, action: int, for_backward: bool) -> Lookup:
        asking = self.backend.start_lookup(bagged, self.padding_id)
        keys, sent = asking.keys_by_owner(self.ranks.size)
        route = Route(self.ranks, f"{_LOOKUP_NAMES[action]} in {self._name}", sent)
        asked = route.there(keys)
        serving = self.backend.start_serving(asked, route.received, self.fields)
        self._meet_index(serving, asked, action, for_backward)
        asking.use_copies(route.back(serving.pool(None, None, (len(asked), self.dim))))
        return _ShardedLookup(asking, serving, route, self._name)

    def shown(self, gradient: Tensor) -> Tensor:
        return gradient.as_subclass(ShardGradient)

    def end_step(self, owner: object) -> None:
        if self._replicas:
            self._replicas.check_averaged()
        super().end_step(owner)

    def check_whole(self) -> None:
        raise RuntimeError(
            f"{self._name} is sharded, so a state_dict or a copy would hold only this rank's rows; "
            "call mh.save and mh.load on every rank"
        )

    def move(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise ValueError(f"move a table to {device} before it is sharded")
        super().move(device)

    def _route(self, occasion: str, fields: Tensor, ids: Tensor) -> tuple[Route, Tensor]:
        """The way of these IDs to their owners, and the order in which they must take it."""
        owners = self.ranks.owners(fields.numpy(force=True), ids.numpy(force=True))
        route, order = Route.to_owners(self.ranks, f"{occasion} in {self._name}", owners)
        return route, torch.from_numpy(order).to(ids.device)

    def _ask_owners(
        self, occasion: str, answer: Callable[[Tensor, Tensor], Tensor], fields: Tensor, ids: Tensor
    ) -> Tensor:
        """What `answer` gives for each ID, on the rank that owns it."""
        route, order = self._route(occasion, fields, ids)
        answers = route.back(answer(route.there(fields[order]), route.there(ids[order])))
        return torch.empty_like(answers).index_copy_(0, order, answers)


class _ShardedLookup:
    """A `Lookup` in two halves: the copies that this rank asked for, and the rows it served."""

    def __init__(self, asking: LocalLookup, serving: Lookup, route: Route, name: str) -> None:
        self._asking = asking
        self._serving = serving
        self._route = route
        self._name = name

    def pool(self, mode: str | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        return self._asking.pool(mode, weights, shape)

    def weight_gradient(self, grad: Tensor) -> Tensor:
        return self._asking.weight_gradient(grad)

    def row_gradient(self, grad: Tensor) -> RowGradient:
        """The gradient of the rows that this rank owns, averaged over the ranks."""
        self._route.confirm(f"the backward of {self._name}")
        gradient = self._serving.row_gradient(self._route.there(self._asking.copies_gradient(grad)))
        gradient.values *= 1 / len(self._route.sent)
        return gradient

    def lacks_rows(self) -> bool:
        return self._serving.lacks_rows()


def _deal_out(whole: BaseTable, share: Table, ranks: GlooRanks) -> None:
    """Fill each rank's `share` from rank 0's `whole` table, a part at a time."""
    parts = whole.parts() if ranks.rank == 0 else iter(())
    while True:
        part = next(parts, {})
        own_layout = {name: [array.dtype.str, array.shape[1:]] for name, array in part.items()}
        layout = ranks.gather("shard", own_layout)[0]
        if not layout:
            return
        if ranks.rank != 0:
            part = {name: np.empty((0, *shape), dtype) for name, (dtype, shape) in layout.items()}
        route, order = Route.to_owners(ranks, "shard", ranks.owners(part["field"], part["id"]))
        arrived = {
            name: ranks.all_to_all(part[name][order], route.sent, route.received)
            for name in sorted(part)
        }
        share.restore(arrived)
