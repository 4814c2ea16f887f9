"""A lookup of a frozen table, with its pooling, in plain torch operations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from manyhot.bags import WEIGHTED_MODES
from manyhot.frozen.table import FrozenTable
from manyhot.ragged import Ragged
from manyhot.table.backend import BaggedIds
from manyhot.torch_internals import assume

# In ONNX Runtime, scattering a row takes as long as reading and adding this many.
_COST_OF_SCATTERING = 8


def look_up(
    table: FrozenTable, bagged: BaggedIds, mode: str | None, weights: Tensor | None
) -> Tensor:
    """Pool the bags, or with no `mode` give a row for each ID."""
    places = _places(table, bagged)
    is_kept = None if table.padding_id is None else bagged.ids != table.padding_id
    if mode is None or (bagged.length == 1 and weights is None):
        rows = table.read(places)
    elif mode in WEIGHTED_MODES:
        rows = _added(table, bagged, places, is_kept, mode, weights)
    else:
        rows = _chosen(table, bagged, places, is_kept, mode)
    return rows.to(table.dtype).reshape(*bagged.shape, table.dim)


def _places(table: FrozenTable, bagged: BaggedIds) -> Tensor:
    if bagged.fields == 1:
        return table.find(bagged.ids, 0)
    if bagged.offsets is not None:
        return table.find(bagged.ids, _bag_numbers(bagged) % bagged.fields)
    ids = bagged.ids.reshape(bagged.samples, bagged.fields, bagged.length)
    return table.find(ids, torch.arange(bagged.fields, device=ids.device)[:, None]).reshape(-1)


def _added(
    table: FrozenTable,
    bagged: BaggedIds,
    places: Tensor,
    is_kept: Tensor | None,
    mode: str,
    weights: Tensor | None,
) -> Tensor:
    if weights is not None:
        weights = weights.to(table.real)
        weights = weights if is_kept is None else torch.where(is_kept, weights, 0)
    sums = _sums(table, bagged, places, weights)
    if mode == "sum":
        return sums
    if weights is None:
        lengths = _kept_before(bagged, is_kept).diff().clamp(min=1).to(table.real)[:, None]
        return sums / (lengths if mode == "mean" else lengths.sqrt())
    terms = weights if mode == "mean" else weights * weights
    totals = sums.new_zeros(sums.shape[0]).scatter_add(0, _bag_numbers(bagged), terms)[:, None]
    return sums * torch.where(totals == 0, 0, 1 / (totals if mode == "mean" else totals.sqrt()))


def _sums(table: FrozenTable, bagged: BaggedIds, places: Tensor, weights: Tensor | None) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        # There, `embedding_bag` would become a loop over the bags.
        return _sums_by_blocks(table, bagged, places, weights)
    rows = table.rows
    if table.scales is not None:
        scales = table.scales.index_select(0, places).to(table.real)
        weights = scales if weights is None else weights * scales
    if rows.dtype != table.real:
        rows = rows.index_select(0, places).to(table.real)
        places = torch.arange(places.shape[0], device=places.device)
    return functional.embedding_bag(
        places,
        rows,
        _offsets(bagged),
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )


def _sums_by_blocks(
    table: FrozenTable, bagged: BaggedIds, places: Tensor, weights: Tensor | None
) -> Tensor:
    blocks = _Blocks(bagged)
    rows = blocks.rows(table, places)
    if weights is not None:
        rows = rows * blocks.spread(weights)[:, :, None]
    # A product is quicker there than a sum.
    sums = rows.new_ones(1, rows.shape[0]) @ rows.flatten(1)
    return blocks.joined(sums.reshape(rows.shape[1:]), Tensor.scatter_add)


def _chosen(
    table: FrozenTable, bagged: BaggedIds, places: Tensor, is_kept: Tensor | None, mode: str
) -> Tensor:
    offsets = _kept_before(bagged, is_kept)
    if is_kept is not None:
        places = places[is_kept.nonzero().flatten()]
    if mode == "max":
        kept = BaggedIds(places, (), offsets.shape[0] - 1, fields=1, offsets=offsets)
        blocks = _Blocks(kept, repeats_last=True)
        greatest = blocks.rows(table, places).amax(0)
        return blocks.joined(greatest, lambda x, *where: x.scatter_reduce(*where, "amax"))
    entries = offsets[:-1] if mode == "first" else offsets[1:] - 1
    return table.read(_with_zero(places)[entries] * (offsets[:-1] < offsets[1:]))


class _Blocks:
    """Bags as the columns of a matrix, since runtimes reduce an axis far quicker than they scatter.

    Block i is the start of bag i, and the further blocks of long bags follow all those. A block is
    filled up with zeros, or it `repeats_last`.
    """

    def __init__(self, bagged: BaggedIds, *, repeats_last: bool = False) -> None:
        self._bags = bagged.samples * bagged.fields
        self._length = bagged.length
        self._owners: Tensor | None = None
        if bagged.offsets is None:
            return
        starts, ends = bagged.offsets[:-1], bagged.offsets[1:]
        lengths = ends - starts
        mean = bagged.offsets[-1] / (self._bags + 1)
        # This length makes the least of the two costs: filling blocks, and scattering further ones.
        best = (2 * _COST_OF_SCATTERING * mean).sqrt().long()
        length = _with_zero(lengths).max().minimum(best).clamp(min=1)
        further = functional.pad((lengths - 1).clamp(min=0) // length, (1, 0)).cumsum(0)
        numbers = torch.arange(_size(further[-1]), device=starts.device)
        self._owners = Ragged(numbers, further).row_numbers()
        later_starts = starts[self._owners] + (numbers - further[self._owners] + 1) * length
        self._length = _size(length)
        assume(self._length >= 1)

        steps = torch.arange(self._length, device=starts.device)[:, None]
        starts = torch.cat([starts, later_starts])
        ends = torch.cat([ends, ends[self._owners]])
        entries = starts + steps
        if repeats_last:
            entries = entries.minimum(ends - 1)
        # Entries count from 1 here, and 0 stands for none.
        self._entries = (entries + 1) * (starts < ends if repeats_last else entries < ends)

    def spread(self, values: Tensor) -> Tensor:
        """A value for each entry, as a matrix."""
        if self._owners is None:
            return values.reshape(self._bags, self._length).T
        flat = functional.pad(values, (1, 0)).gather(0, self._entries.reshape(-1))
        return flat.reshape(self._entries.shape)

    def rows(self, table: FrozenTable, places: Tensor) -> Tensor:
        matrix = self.spread(places)
        return table.read(matrix.reshape(-1)).reshape(*matrix.shape, table.dim)

    def joined(self, rows: Tensor, scatter: Callable[..., Tensor]) -> Tensor:
        """A row for each bag, from one for each block."""
        if self._owners is None:
            return rows
        # `index_add` becomes ONNX's ScatterND, whose threads lose terms where indices repeat.
        later = rows.narrow(0, self._bags, self._owners.shape[0])
        targets = self._owners[:, None].expand_as(later)
        return scatter(rows.narrow(0, 0, self._bags), 0, targets, later)


def _size(number: Tensor) -> int:
    size: int = number.item()  # type: ignore[assignment]
    assume(size >= 0)
    return size


def _with_zero(vector: Tensor) -> Tensor:
    return torch.cat([vector, vector.new_zeros(1)])


def _offsets(bagged: BaggedIds) -> Tensor:
    if bagged.offsets is not None:
        return bagged.offsets
    count = bagged.samples * bagged.fields
    return torch.arange(count + 1, device=bagged.ids.device) * bagged.length


def _kept_before(bagged: BaggedIds, is_kept: Tensor | None) -> Tensor:
    """The offsets that the bags have without their padding."""
    if is_kept is None:
        return _offsets(bagged)
    return functional.pad(is_kept.long(), (1, 0)).cumsum(0).gather(0, _offsets(bagged))


def _bag_numbers(bagged: BaggedIds) -> Tensor:
    """The bag of each ID."""
    return Ragged(bagged.ids, _offsets(bagged)).row_numbers()
