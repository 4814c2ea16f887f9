"""A lookup of a frozen table, with its pooling, in plain torch operations."""

import math

import torch
from torch import Tensor

from manyhot.bags import WEIGHTED_MODES
from manyhot.frozen.table import FrozenTable
from manyhot.table.backend import BaggedIds


def look_up(
    table: FrozenTable, bagged: BaggedIds, mode: str | None, weights: Tensor | None
) -> Tensor:
    """Pool the bags, or with no `mode` give a row for each ID."""
    rows = table(bagged.ids, 0 if bagged.fields == 1 else _bag_numbers(bagged) % bagged.fields)
    is_kept = torch.ones_like(bagged.ids, dtype=torch.bool)
    if table.padding_id is not None:
        is_kept = bagged.ids != table.padding_id
    if mode in WEIGHTED_MODES:
        rows = _added(bagged, rows, is_kept, mode, weights)
    elif mode is not None:
        rows = _chosen(bagged, rows, is_kept, mode)
    return rows.to(table.dtype).reshape(*bagged.shape, table.dim)  # type: ignore[no-any-return]


def _added(
    bagged: BaggedIds, rows: Tensor, is_kept: Tensor, mode: str, weights: Tensor | None
) -> Tensor:
    factors = is_kept.to(rows.dtype)[:, None]
    if weights is not None:
        factors = torch.where(is_kept, weights.to(rows.dtype), 0)[:, None]
        rows = rows * factors
    sums = _sums(bagged, rows)
    if mode == "sum":
        return sums
    divisors = _sums(bagged, factors) if mode == "mean" else _sums(bagged, factors * factors).sqrt()
    return torch.where(divisors == 0, 0, sums / divisors)


def _chosen(bagged: BaggedIds, rows: Tensor, is_kept: Tensor, mode: str) -> Tensor:
    size = rows.shape[0]
    # The entry of the highest rank wins, and a bag whose highest is 0 has no entry.
    entries = torch.arange(size, device=rows.device)
    ranks = (size - entries if mode == "first" else entries + 1) * is_kept
    highest = _greatest(bagged, ranks[:, None], 0)
    if mode == "max":
        candidates = torch.where(is_kept[:, None], rows, -math.inf)
        return torch.where(highest == 0, 0, _greatest(bagged, candidates, -math.inf))
    by_rank = rows.flip(0) if mode == "first" else rows
    return torch.cat([rows.new_zeros(1, rows.shape[1]), by_rank]).index_select(0, highest[:, 0])


def _sums(bagged: BaggedIds, values: Tensor) -> Tensor:
    shape = bagged.samples * bagged.fields, values.shape[1]
    if bagged.offsets is None:
        return values.reshape(shape[0], bagged.length, shape[1]).sum(1)
    # `index_add` becomes ONNX's ScatterND, whose threads lose terms where indices repeat.
    return values.new_zeros(shape).scatter_add(0, _targets(bagged, values), values)


def _greatest(bagged: BaggedIds, values: Tensor, lowest: float) -> Tensor:
    start = values.new_full((bagged.samples * bagged.fields, values.shape[1]), lowest)
    return start.scatter_reduce(0, _targets(bagged, values), values, "amax")


def _targets(bagged: BaggedIds, values: Tensor) -> Tensor:
    return _bag_numbers(bagged)[:, None].expand_as(values)


def _bag_numbers(bagged: BaggedIds) -> Tensor:
    """The bag of each ID."""
    if bagged.offsets is None:
        bags = torch.arange(bagged.samples * bagged.fields, device=bagged.ids.device)
        return bags[:, None].expand(-1, bagged.length).reshape(-1)
    # ONNX has no `searchsorted`. An ID's bag is the number of bags that end at it or before.
    ends = bagged.offsets[1:]
    ending = ends.new_zeros(bagged.ids.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
    return ending.cumsum(0)[:-1]
