"""What the PyTorch library asks of a table's device, on tensors.

`cpu/backend.py` and `gpu/backend.py` implement it, and `devices.py` chooses between them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import NO_ROW
from manyhot.kernels.devices import is_capturing
from manyhot.table.base import BaseTable
from manyhot.table.cpu.bags import DistinctIds
from manyhot.table.cpu.table import Table
from manyhot.table.cpu.update import Update
from manyhot.table.halves import BFLOAT16, FLOAT16

# The types that tables and kernels compute in.
NUMPY_TYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
TORCH_TYPES = {numpy_type: torch_type for torch_type, numpy_type in NUMPY_TYPES.items()}
# The types that weights may have besides. A table of such computes in float32.
HALVES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
_HALF_TYPES = {half: torch_type for torch_type, half in HALVES.items()}

# A rule's numbers. For a capturable optimizer on a GPU, some may be tensors of one number.
Settings = Mapping[str, Any]


def weight_type(table: BaseTable) -> torch.dtype:
    return TORCH_TYPES[table.dtype] if table.half is None else _HALF_TYPES[table.half]


def empty_table(
    dim: int, dtype: torch.dtype, *, device_rows: int | None = None, **settings: Any
) -> Table:
    """A table for weights of this type, with the other `settings` of a `Table`."""
    if dtype not in NUMPY_TYPES and dtype not in HALVES:
        raise TypeError(f"a growing table is bfloat16, float16, float32 or float64, not {dtype}")
    real = NUMPY_TYPES[torch.promote_types(dtype, torch.float32)]
    table = Table({"weight": dim}, dtype=real, half=HALVES.get(dtype), **settings)
    table.device_rows = device_rows
    return table


@dataclass
class BaggedIds:
    """The IDs of one lookup, their bags, and the shape of the result without its last axis.

    There are `samples` by `fields` bags: each of `length` IDs, or bounded by unchecked `offsets`.
    They and their rows in the result go sample by sample, unless they go `by_field`.
    `numbers` has the table's own number for each field, if they differ. It never falls.
    `distinct` is given where the CPU has listed these IDs already. `longest` is the most IDs in
    a bag when the offsets were checked, and only guides the choice of a kernel.
    """

    ids: Tensor
    shape: tuple[int, ...]
    samples: int
    fields: int
    length: int = -1
    offsets: Tensor | None = None
    by_field: bool = False
    numbers: tuple[int, ...] | None = None
    distinct: DistinctIds | None = None
    longest: int = 0


@dataclass
class RowGradient:
    """A row of `values` for each of some IDs. `rows` holds while the table has these `removals`.

    In a CUDA graph its size is fixed, so it also has entries with NO_ROW, which count for nothing.
    """

    fields: Tensor
    ids: Tensor
    rows: Tensor
    values: Tensor
    removals: int

    @property
    def borrowed(self) -> Tensor | None:
        """A tensor from autograd that it has yet to read, and which therefore must not change."""
        return None

    def only(self, flags: Tensor) -> "RowGradient":
        """The flagged IDs' part."""
        if is_capturing(flags.device):
            rows = self.rows.masked_fill(~flags, NO_ROW)
            return RowGradient(self.fields, self.ids, rows, self.values, self.removals)
        chosen = flags.nonzero().flatten()
        fields, ids, rows = self.fields[chosen], self.ids[chosen], self.rows[chosen]
        return RowGradient(fields, ids, rows, self.values[chosen], self.removals)


class Lookup(Protocol):
    """A batch of IDs whose rows are found. A `grad` is contiguous, with the shape of the result."""

    def pool(self, mode: str | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        """A new tensor with a row for each bag, or without a `mode` for each ID."""

    def weight_gradient(self, grad: Tensor) -> Tensor:
        """The gradient of the `weights` that were pooled with."""

    def row_gradient(self, grad: Tensor) -> RowGradient:
        """The gradient of each distinct ID that has a row."""

    def lacks_rows(self) -> bool:
        """Whether any of its IDs, the padding ID aside, had no row."""


class LocalLookup(Lookup, Protocol):
    """A lookup within one process. Either `find_rows` or `keys_by_owner` comes first."""

    def find_rows(self, action: int, *, for_backward: bool) -> None:
        """Meet the index. `action` is READ, ADMIT, REFRESH or COUNT, as in `Table.look_up`."""

    def count_into(self, tally: Any) -> None:
        """Have `find_rows` add its IDs to one of the back end's tallies."""

    def hide_rows(self, first: int) -> None:
        """Read the rows from this number on as if their IDs had none."""

    def keys_by_owner(self, ranks: int) -> tuple[Tensor, Array]:
        """The distinct IDs as `routing.KEY`s, rank by rank, and how many each rank owns.

        A key is a row of two int64. The padding ID is left out.
        """

    def use_copies(self, copies: Tensor) -> None:
        """Pool these rows, one for each of those keys, in place of the table's."""

    def copies_gradient(self, grad: Tensor) -> Tensor:
        """The gradient of each of those copies."""


class Backend(Protocol):
    """A table on one device.

    `core` has its settings, clock and sizes, and moves its contents as host arrays. `fields`
    (int32) and `ids` (int64) are contiguous vectors of one length, on `device`.
    """

    # If it does not, its caller checks them, and sets `BaggedIds.longest`.
    checks_offsets: bool

    @property
    def core(self) -> BaseTable: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def host_core(self) -> Table | None:
        """`core`, if it lies in the host's memory."""

    def on_host(self) -> Table:
        """The table in the host's memory: `core` itself if it lies there, or else a copy."""

    def ids(self, field: int) -> Tensor:
        """The field's IDs that have a row, in rising order."""

    def top_k(self, queries: Tensor, k: int, field: int) -> tuple[Tensor, Tensor]:
        """Each query's greatest dot products with the field's rows, falling, and their IDs."""

    def find(self, fields: Tensor, ids: Tensor) -> Tensor:
        """Each ID's row number, or NO_ROW."""

    def read(self, fields: Tensor, ids: Tensor) -> Tensor:
        """A copy of each ID's weights, or zeros where it has no row."""

    def counts(self, fields: Tensor, ids: Tensor) -> Tensor:
        """Each ID's occurrences (int64), whether it has a row or waits for one."""

    def write(self, fields: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Give IDs these weights, whatever the entry rule. Of a repeated ID, the last stay."""

    def refresh(self, fields: Tensor, ids: Tensor) -> None:
        """Mark these IDs, which have rows, as seen at the present step."""

    def remove(self, fields: Tensor, ids: Tensor) -> None:
        """Forget the rows and counters of these IDs."""

    def new_tally(self, fields: Array) -> Any:
        """Counters for the lookups of `fields`, which are all that the table has."""

    def read_tally(self, tally: Any) -> Array:
        """For each field, the occurrences of IDs, and those that found a row already there."""

    def start_lookup(self, bagged: BaggedIds, padding_id: int | None) -> LocalLookup:
        """A lookup of these IDs, which has not met the index yet."""

    def start_serving(self, keys: Tensor, received: Array, fields: Array) -> LocalLookup:
        """A lookup of the keys that came from the ranks: `received[r]` of them from rank r.

        `fields` are all that the table has, rising.
        """

    def add_up(self, gradient: RowGradient) -> RowGradient:
        """Sum the values of each ID, in their order."""

    def update(
        self,
        update: Update,
        gradient: RowGradient,
        columns: Mapping[str, str],
        settings: Settings,
    ) -> None:
        """Apply a rule to these distinct rows. `columns` names that of each of its arrays."""
