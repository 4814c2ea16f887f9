"""A lookup's gradient on a GPU, which is added up only where it is used."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyhot.kernels.devices import is_capturing
from manyhot.kernels.gpu import sums
from manyhot.kernels.gpu.embedding import Paging
from manyhot.table.backend import RowGradient


class Terms(NamedTuple):
    """A batch's keys, the row at each leader, and what adds up to the gradient of each.

    `places` are those of the rows under this `paging`.
    """

    fields: Tensor
    ids: Tensor
    rows: Tensor
    groups: sums.Groups
    shares: sums.Shares
    places: Tensor
    paging: Paging | None


class DeferredGradient(RowGradient):
    """A gradient that is still its `terms`, which an update takes as they are.

    Reading any of its tensors adds them up, and waits. A graph cannot wait, so there it gets a row
    for each position, and most of those are zeros.
    """

    def __init__(self, terms: Terms, real: torch.dtype, removals: int) -> None:
        self.terms: Terms | None = terms
        self.removals = removals
        self._real = real

    @property
    def borrowed(self) -> Tensor | None:
        return None if self.terms is None else self.terms.shares.grad

    def __getattr__(self, name: str) -> Any:
        if name not in ("fields", "ids", "rows", "values"):
            raise AttributeError(name)
        self._add_up()
        return getattr(self, name)

    def _add_up(self) -> None:
        assert self.terms is not None
        fields, ids, rows, groups, shares, *_ = self.terms
        has_row = rows >= 0
        width = shares.grad.shape[-1]
        if is_capturing(rows.device):
            numbers = torch.arange(len(rows), device=rows.device)
            values = rows.new_zeros(len(rows), width, dtype=self._real)
        else:
            numbers = has_row.cumsum(0) - 1
            chosen = has_row.nonzero().flatten()
            fields, ids, rows = fields[chosen], ids[chosen], rows[chosen]
            values = rows.new_empty(len(rows), width, dtype=self._real)
        sums.add_into(groups, shares, torch.where(has_row, numbers, -1), values)
        self.fields, self.ids, self.rows, self.values = fields, ids, rows, values
        self.terms = None
