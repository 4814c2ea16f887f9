"""The rows of a table as buffers, found by operations that every runtime has.

IDs are grouped in buckets by their remainder, and rise within each. A lookup bisects one bucket,
in as many steps as the longest needs. That is about four, whatever the size of the table.
"""

import numpy as np
import torch
from torch import Tensor, nn

from manyhot.arrays import Array
from manyhot.nn.inputs import integers
from manyhot.nn.store import TableStore
from manyhot.table.snapshot import slots_in_order

_NUMBERS_PER_PIECE = 1 << 22
_INT8_LEVELS = 127


class FrozenTable(nn.Module):
    """What `layer.table` is in a frozen model. It has `ids`, `contains`, `get` and `topk`.

    Its field i is the store's `fields[i]`. Rows are kept as `stored`, and read as `dtype`.
    """

    # The IDs, bucket by bucket. The first and the last entry are spare, and row 0 is zeros.
    keys: Tensor
    rows: Tensor
    scales: Tensor | None
    # Where each bucket's keys start, and for each field its first bucket and number of buckets.
    starts: Tensor
    first_buckets: Tensor
    bucket_counts: Tensor
    # Only its type counts. As a buffer, it follows `half()` and `float()` with the other layers.
    result: Tensor

    def __init__(self, store: TableStore, fields: Array, stored: torch.dtype | None) -> None:
        super().__init__()
        self.dim = store.dim
        self.register_buffer("result", torch.zeros((), dtype=store.dtype), persistent=False)
        self.padding_id = store.padding_id
        only = int(fields[0]) if len(fields) == 1 else None
        with store.lock:
            slots = slots_in_order(store.core, admitted=True, field=only)
            places = fields.searchsorted(slots["tag"] - 1)
            sizes = np.bincount(places, minlength=len(fields))
            # An even number would leave buckets empty where IDs end in zero bits.
            bucket_counts = sizes | 1
            first_buckets = bucket_counts.cumsum() - bucket_counts
            buckets = first_buckets[places] + slots["id"] % bucket_counts[places]
            slots = slots[np.argsort(buckets, kind="stable")]
            rows, scales = _read_rows(store, slots, stored or self.dtype)
        lengths = np.bincount(buckets, minlength=bucket_counts.sum())
        self._bounds: list[int] = np.append(1, 1 + sizes.cumsum()).tolist()
        steps = max(int(lengths.max()) - 1, 0).bit_length()
        self._strides = [1 << bit for bit in reversed(range(steps))]
        arrays = {
            "keys": np.pad(slots["id"], 1),
            "starts": np.append(1, 1 + lengths.cumsum()),
            "first_buckets": first_buckets,
            "bucket_counts": bucket_counts,
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array))
        self.register_buffer("rows", rows)
        self.register_buffer("scales", scales)
        self.to(store.backend.device)

    @property
    def device(self) -> torch.device:
        return self.keys.device

    @property
    def dtype(self) -> torch.dtype:
        return self.result.dtype

    @property
    def real(self) -> torch.dtype:
        """The type of the arithmetic."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def extra_repr(self) -> str:
        return f"{self._bounds[-1] - 1:,} rows of {self.dim}, {self.rows.dtype}"

    def ids(self, field: int = 0) -> Tensor:
        return self.keys[self._span(field)].sort().values

    def contains(self, ids: Tensor, field: int = 0) -> Tensor:
        self._span(field)
        return (self._find(integers("IDs", ids, self.device), field) > 0).reshape(ids.shape)

    def get(self, ids: Tensor, field: int = 0) -> Tensor:
        self._span(field)
        rows = self(integers("IDs", ids, self.device), field)
        return rows.to(self.dtype).reshape(*ids.shape, self.dim)  # type: ignore[no-any-return]

    def topk(self, queries: Tensor, k: int, field: int = 0) -> tuple[Tensor, Tensor]:
        """As a live table's, but all scores are held at once."""
        span = self._span(field)
        scores = queries.to(self.real) @ self.rows[span].to(self.real).T
        if self.scales is not None:
            scores = scores * self.scales[span]
        best, places = scores.topk(min(k, span.stop - span.start))
        return best, self.keys[span][places]

    def forward(self, ids: Tensor, fields: Tensor | int) -> Tensor:
        """The row of each of a vector of IDs, in the type of the arithmetic."""
        places = self._find(ids, fields)
        rows = self.rows.index_select(0, places).to(self.real)
        return rows if self.scales is None else rows * self.scales.index_select(0, places)[:, None]

    def _find(self, ids: Tensor, fields: Tensor | int) -> Tensor:
        """Each ID's place, or 0."""
        buckets = self.first_buckets[fields] + ids.remainder(self.bucket_counts[fields])
        places = self.starts.index_select(0, buckets)
        ends = self.starts.index_select(0, buckets + 1)
        for stride in self._strides:
            further = torch.where(places + stride < ends, places + stride, places)
            places = torch.where(self.keys.index_select(0, further) <= ids, further, places)
        return places * ((places < ends) & (self.keys.index_select(0, places) == ids))

    def _span(self, field: int) -> slice:
        """The places of a field's IDs, or IndexError."""
        count = len(self._bounds) - 1
        if not 0 <= field < count:
            raise IndexError(f"field {field} is out of range: the table has {count}")
        return slice(self._bounds[field], self._bounds[field + 1])


def _read_rows(
    store: TableStore, slots: Array, stored: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """A row of zeros and then the slots' rows. In int8, each has a scale."""
    rows = torch.zeros(len(slots) + 1, store.dim, dtype=stored, device="cpu")
    scales = (
        torch.zeros(len(rows), dtype=store.real, device="cpu") if stored == torch.int8 else None
    )
    length = _NUMBERS_PER_PIECE // store.dim + 1
    for start in range(0, len(slots), length):
        values = torch.from_numpy(store.core.read(slots[start : start + length], "weight"))
        piece = slice(start + 1, start + 1 + length)
        if scales is not None:
            scales[piece] = values.abs().amax(1) / _INT8_LEVELS
            values = (values / scales[piece, None]).nan_to_num(0, 0, 0).round()
            values = values.clamp(-_INT8_LEVELS, _INT8_LEVELS)
        rows[piece] = values
        if (values.isfinite() & ~rows[piece].isfinite()).any():
            raise ValueError(f"a row has a number beyond the range of {stored}")
    return rows, scales
