"""What retrieval asks of a table: negatives to train on, and the best rows that are allowed."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.nn.inputs import any_ids, integers
from manyhot.nn.store import TableStore
from manyhot.ragged import Ragged
from manyhot.table.base import BaseTable
from manyhot.table.sampling import Chances
from manyhot.torch_internals import is_in_backward, is_in_custom_forward, saved_tensors_are_hooked

# The best `k` scores of each query, falling, and their IDs.
Search = Callable[[Tensor, int], tuple[Tensor, Tensor]]

# Queries that leave out no more IDs than this are searched together.
_SHORT_HISTORY = 32
# Queries are scored in blocks, so that their scores take about 16 MiB however many they are.
_SCORES_PER_BLOCK = 1 << 22


class _ChanceLists:
    """A table's lists of chances, by field and power."""

    def __init__(self) -> None:
        self.latest: dict[tuple[int, float], Chances] = {}
        # Activation checkpointing repeats a draw with the same random numbers, which name its list.
        self.repeatable: dict[tuple[int, float, bytes], Chances] = {}
        self.step = -1


_lists: weakref.WeakKeyDictionary[BaseTable, _ChanceLists] = weakref.WeakKeyDictionary()


def draw(store: TableStore, field: int, power: float, shares: Array) -> tuple[Array, Array]:
    """`Chances.draw` from a recent list, or in a repeat from the list that it had before."""
    table = store.core
    lists = _lists.setdefault(table, _ChanceLists())
    if lists.step != table.step:
        lists.step = table.step
        lists.repeatable.clear()
    name = field, power, shares[:1].tobytes()
    chances = lists.repeatable.get(name) if is_in_backward() else None
    if chances is None:
        chances = lists.latest.get((field, power))
        if chances is None or not chances.is_recent(table):
            lists.latest = {key: x for key, x in lists.latest.items() if x.is_recent(table)}
            chances = lists.latest[field, power] = Chances(table, field, power)
    if is_in_custom_forward() or saved_tensors_are_hooked():
        lists.repeatable[name] = chances
    return chances.draw(shares, store.ranks)


def search_among(store: TableStore, fields: Tensor, ids: Tensor) -> Search:
    """A search of those of these distinct IDs that have a row."""
    has_row = store.find(fields, ids) >= 0
    ids = ids[has_row]
    rows = store.read(fields[has_row], ids).to(store.real)

    def search(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        blocks = queries.split(_SCORES_PER_BLOCK // max(len(ids), 1) + 1)  # type: ignore[no-untyped-call]
        best = [(block @ rows.T).topk(min(k, len(ids))) for block in blocks]
        return torch.cat([x.values for x in best]), ids[torch.cat([x.indices for x in best])]

    return search


def search_without(
    search: Search, queries: Tensor, k: int, without: Ragged, filler: int
) -> tuple[Tensor, Tensor]:
    """Search without each query's own IDs. Where too few are left, `filler` scores -inf."""
    # One long history must not slow all queries. Sharded ranks all search twice, whatever theirs.
    is_long = without.lengths() > _SHORT_HISTORY
    groups = (~is_long).nonzero().flatten(), is_long.nonzero().flatten()
    found = [_best_allowed(search, queries[x], k, without[x], filler) for x in groups]
    order = torch.cat(groups).argsort()
    return torch.cat([x[0] for x in found])[order], torch.cat([x[1] for x in found])[order]


def query_matrix(queries: Tensor, dim: int, device: torch.device) -> Tensor:
    """The checked queries of a search in a table of this width, one in each row."""
    if queries.shape[-1:] != (dim,):
        raise ValueError(f"queries must end in an axis of {dim}, not {tuple(queries.shape)}")
    if not queries.is_floating_point():
        raise TypeError(f"queries must be floats, not {queries.dtype}")
    if queries.device != device:
        raise ValueError(f"the table is on {device}, but the queries on {queries.device}")
    return queries.reshape(-1, dim)


def ids_among(among: Any, device: torch.device) -> Tensor:
    """The only IDs to search, which all queries share."""
    ids, shape = any_ids(among, device)
    if len(shape) != 1:
        raise ValueError(f"among must be one vector of IDs, not of shape {shape}")
    return ids


def ids_by_query(without: Any, shape: tuple[int, ...], device: torch.device) -> Ragged:
    """The IDs that each of the queries of this `shape` leaves out, as one axis of rows."""
    if isinstance(without, Ragged):
        if without.shape not in (shape, (*shape, 1)) or without.values.dim() != 1:
            raise ValueError(
                f"without needs a row of IDs for each query: {shape}, not {without.shape}"
            )
        return without.with_values(integers("without", without.values, device)).reshape(-1)
    ids, own_shape = any_ids(without, device)
    if not own_shape or own_shape[:-1] != shape:
        raise ValueError(
            f"without needs a row of IDs for each query: {shape}, not {own_shape[:-1]}"
        )
    return Ragged(ids, torch.arange(math.prod(shape) + 1, device=device) * own_shape[-1])


def _best_allowed(
    search: Search, queries: Tensor, k: int, without: Ragged, filler: int
) -> tuple[Tensor, Tensor]:
    """Ask for as many more as may have to go, and drop those."""
    greatest = torch.iinfo(torch.int64).max
    left_out = without.to_padded(greatest).sort().values
    scores, ids = search(queries, k + left_out.shape[1])
    if left_out.shape[1] == 0:
        return scores, ids
    places = torch.searchsorted(left_out, ids.contiguous())
    is_out = left_out.gather(1, places.clamp(max=left_out.shape[1] - 1)) == ids
    is_out &= places < without.lengths()[:, None]
    kept = is_out.to(torch.uint8).argsort(stable=True)[:, :k]
    scores = scores.masked_fill(is_out, -torch.inf).gather(1, kept)
    return scores, ids.masked_fill(is_out, filler).gather(1, kept)
