"""Rows of uneven length."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Ragged:
    """Rows of uneven length: row i is `values[offsets[i]:offsets[i + 1]]`.

    `offsets` rises from 0 to `len(values)`. `shape` arranges the rows, and defaults to one axis.
    `values` may have trailing axes.
    """

    def __init__(self, values: Tensor, offsets: Tensor, shape: Sequence[int] | None = None) -> None:
        if not isinstance(values, Tensor) or not isinstance(offsets, Tensor):
            raise TypeError("values and offsets must be tensors; for lists use Ragged.from_lists")
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
        if values.dim() == 0 or offsets.dim() != 1 or offsets.shape[0] == 0:
            raise ValueError("values needs an axis, and offsets one more entry than there are rows")
        rows = offsets.shape[0] - 1
        self.values = values
        self.offsets = offsets
        self.shape = (rows,) if shape is None else tuple(shape)
        if math.prod(self.shape) != rows:
            raise ValueError(f"shape {self.shape} does not hold {rows} rows")

    @classmethod
    def from_lists(cls, rows: Sequence[Any], dtype: torch.dtype | None = None) -> "Ragged":
        """From nested lists, whose innermost lists become the rows."""
        shape = [len(rows)]
        while any(len(row) and isinstance(row[0], list | tuple) for row in rows):
            if len({len(row) for row in rows}) > 1:
                raise ValueError("only the innermost lists may differ in length")
            shape.append(len(rows[0]))
            rows = [inner for row in rows for inner in row]
        flat = [value for row in rows for value in row]
        offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
        return cls(
            torch.tensor(flat, dtype=dtype or (None if flat else torch.int64)), offsets, shape
        )

    def tolist(self) -> list[Any]:
        values, offsets = self.values.tolist(), self.offsets.tolist()
        rows = [values[offsets[i] : offsets[i + 1]] for i in range(len(offsets) - 1)]
        for axis in range(len(self.shape) - 1, 0, -1):
            size = self.shape[axis]
            rows = [rows[i * size : (i + 1) * size] for i in range(math.prod(self.shape[:axis]))]
        return rows

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """As `Tensor.to`. The offsets follow to the device and keep their dtype."""
        values = self.values.to(*args, **kwargs)
        return Ragged(values, self.offsets.to(values.device), self.shape)
