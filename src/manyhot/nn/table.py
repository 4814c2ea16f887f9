"""What `layer.table` is: the rows of an embedding layer, by ID."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import MAX_COUNT
from manyhot.nn.inputs import any_ids, whole_number
from manyhot.nn.placement import Placement
from manyhot.nn.replay import LookupLog
from manyhot.ops.backend import uses_triton
from manyhot.ranks import SINGLE_PROCESS
from manyhot.table import snapshot
from manyhot.table.base import BaseTable
from manyhot.table.cpu.table import Table
from manyhot.table.entry import Entry
from manyhot.table.state import RowStates
from manyhot.torch_internals import outside_graphs

if TYPE_CHECKING:
    from manyhot.table.gpu.table import DeviceTable

_CLOCK = ("num_fields", "seed", "step", "lookups")
STATE_KEYS = (*snapshot.NAMES, *_CLOCK)
_CPU = torch.device("cpu")
NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}

# While this is set, `state_dict` and `load_state_dict` pass over tables.
TABLES_LEFT_OUT = contextvars.ContextVar("tables_left_out", default=False)


@contextlib.contextmanager
def tables_left_out() -> Iterator[None]:
    token = TABLES_LEFT_OUT.set(True)
    try:
        yield
    finally:
        TABLES_LEFT_OUT.reset(token)


class EmbeddingTable:
    """The rows of a `DynamicEmbedding` or `DynamicEmbeddingBag`.

    Methods take IDs as a tensor, an array or a list, of any shape, and give tensors on the table's
    device. Set `counting` to False to stop lookups from counting and admitting, as in a second
    pass over the same data.

    Once sharded, all ranks call a method that takes IDs together, each with any IDs it likes.
    `len`, `ids`, `nbytes`, `waiting` and the counts of removed rows are this rank's share.

    >>> table = mh.nn.DynamicEmbedding(2).table
    >>> table.set([7, -1], torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    >>> table.ids().tolist(), table.get([7, 8]).tolist()
    ([-1, 7], [[1.0, 2.0], [0.0, 0.0]])
    """

    def __init__(self, core: Table, fields: int | None, padding_id: int | None) -> None:
        self.fields = fields
        self.padding_id = padding_id
        self.counting = True
        # The rest is for the layers, optimizers and checkpoints of this package.
        self.core: Table | DeviceTable = core
        self.placement = Placement()
        self.states = RowStates()
        self.log = LookupLog()
        self.writes = 0
        # Kernels release the GIL, and growth moves the memory that they read.
        self.lock = threading.RLock()

    def __len__(self) -> int:
        return len(self.core)

    def __repr__(self) -> str:
        return f"EmbeddingTable({len(self):,} rows of {self.dim}, {self.waiting:,} IDs waiting)"

    @property
    def dim(self) -> int:
        return int(self.core.columns["weight"].stop)

    @property
    def dtype(self) -> torch.dtype:
        with self.lock:
            return torch.float32 if self.core.dtype.itemsize == 4 else torch.float64

    @property
    def device(self) -> torch.device:
        return _CPU if isinstance(self.core, Table) else self.core.device

    @property
    def entry(self) -> Entry | None:
        return self.core.entry

    @property
    def max_rows(self) -> int | None:
        return self.core.max_rows

    @property
    def waiting(self) -> int:
        """How many IDs have a counter but no row yet."""
        return self.core.waiting

    @property
    def nbytes(self) -> int:
        """The memory of rows, their optimizer state, counters and the index."""
        return self.core.nbytes

    @outside_graphs
    def ids(self, field: int = 0) -> Tensor:
        """The field's IDs that have a row, in rising order."""
        tag = self._checked(field) + 1
        with self.lock:
            if not isinstance(self.core, Table):
                return self.core.ids_of(tag - 1)
            pieces = [slots["id"][slots["tag"] == tag] for slots in self.core.slots(admitted=True)]
        return torch.from_numpy(np.sort(np.concatenate(pieces)))

    @outside_graphs
    def contains(self, ids: Any, field: int = 0) -> Tensor:
        """Whether each ID has a row."""
        fields, flat, shape = self._keys(ids, field)
        with self.lock:
            return (self.placement.ask_owners(fields, flat, self._find) >= 0).view(shape)

    @outside_graphs
    def get(self, ids: Any, field: int = 0) -> Tensor:
        """A copy of each ID's row, or zeros where it has none. Nothing is counted."""
        fields, flat, shape = self._keys(ids, field)
        with self.lock:
            return self.placement.ask_owners(fields, flat, self._read).view(*shape, self.dim)

    @outside_graphs
    def set(self, ids: Any, rows: Any, field: int = 0) -> None:
        """Give IDs these rows, whatever the entry rule. Of a repeated ID, the last row stays.

        Counts and optimizer state are kept. The padding ID is passed over.
        """
        fields, flat, shape = self._keys(ids, field)
        values = torch.as_tensor(rows, dtype=self.dtype).detach()
        if not values.is_cpu and values.device != self.device:
            raise ValueError(f"the table is on {self.device}, but the rows are on {values.device}")
        if values.shape != (*shape, self.dim):
            raise ValueError(
                f"rows must have shape {(*shape, self.dim)}, not {tuple(values.shape)}"
            )
        matrix = values.reshape(-1, self.dim).to(self.device)
        if self.padding_id is not None:
            kept = flat != self.padding_id
            fields, flat, matrix = fields[kept], flat[kept], matrix[kept]
        with self.lock:
            fields, flat, matrix = self.placement.to_owners(fields, flat, matrix)
            if isinstance(self.core, Table):
                numbers = self.core.insert(fields.numpy(), flat.numpy())
                self.core.write(numbers, "weight", matrix.numpy())
            else:
                self.core.set_weights(fields, flat, matrix, self.fields or 1)
            self.writes += 1

    @outside_graphs
    def remove(self, ids: Any, field: int = 0) -> int:
        """Forget these IDs' rows, state and counts. Returns how many rows went."""
        fields, flat, _ = self._keys(ids, field)
        with self.lock:
            before = len(self)
            fields, flat = self.placement.to_owners(fields, flat)
            if isinstance(self.core, Table):
                self.core.remove(fields.numpy(), flat.numpy())
            else:
                self.core.remove(fields, flat)
            return before - len(self)

    @outside_graphs
    def evict(self, idle_steps: int | None = None, min_count: int | None = None) -> int:
        """Forget cold IDs, waiting ones too, in all fields. Returns how many rows went.

        An ID goes if no training lookup held it in the last `idle_steps` optimizer steps or since,
        or if it has occurred fewer than `min_count` times.
        """
        if idle_steps is None and min_count is None:
            raise ValueError("give idle_steps, min_count or both")
        if idle_steps is not None:
            idle_steps = whole_number("idle_steps", idle_steps, 0)
        if min_count is not None:
            min_count = whole_number("min_count", min_count, 0)
        with self.lock:
            before = len(self)
            self.core.evict(idle_steps, min_count)
            return before - len(self)

    def clock(self) -> dict[str, int]:
        """The numbers that are saved beside the rows."""
        numbers = self.fields or 1, self.core.seed, self.core.step, self.core.lookups
        return dict(zip(_CLOCK, numbers, strict=True))

    def blank(self, clock: Mapping[str, int]) -> Table:
        """An empty core with this table's settings, for saved rows to be loaded into."""
        if clock["num_fields"] != (self.fields or 1):
            raise ValueError(f"it has {clock['num_fields']} fields, not {self.fields or 1}")
        if not 0 <= clock["step"] <= MAX_COUNT or clock["lookups"] < 0:
            raise ValueError("its step or number of lookups is out of range")
        core = Table(
            {"weight": self.dim},
            dtype=NUMPY_TYPES[self.dtype],
            entry=self.entry,
            max_rows=self.max_rows,
            seed=clock["seed"],
            init_std=self.core.init_std,
        )
        core.step, core.lookups = clock["step"], clock["lookups"]
        return core

    def replace_core(self, core: Table) -> None:
        """The table stays on its device."""
        with self.lock:
            self._adopt(core if isinstance(self.core, Table) else _copy_to(self.device, core))

    def move(self, device: torch.device) -> None:
        """Take the rows, counters and optimizer state to another device."""
        with self.lock:
            if not uses_triton(device):
                self._adopt(self.on_host())
            elif self.placement.ranks is SINGLE_PROCESS:
                self._adopt(_copy_to(device, self.core))
            else:
                raise ValueError(f"move a table to {device} before it is sharded")

    def on_host(self) -> Table:
        """The core itself, or a copy of one that lies on a GPU."""
        return (
            self.core if isinstance(self.core, Table) else Table({"weight": 1}).fill_from(self.core)
        )

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the weights, counts and ages. Optimizers save their own state."""
        self.placement.check_whole()
        with self.lock:
            clock = {name: np.array(number, np.int64) for name, number in self.clock().items()}
            arrays = snapshot.snapshot(self.core) | clock
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace all rows, or raise ValueError and change nothing."""
        self.placement.check_whole()
        arrays = {name: as_array(name, state[name]) for name in STATE_KEYS}
        if any(arrays[name].shape or arrays[name].dtype != np.int64 for name in _CLOCK):
            raise ValueError(f"each of {', '.join(_CLOCK)} must be one integer")
        core = self.blank({name: int(arrays[name]) for name in _CLOCK})
        snapshot.restore(core, arrays, self.fields or 1)
        with self.lock:
            self.states.move_to(core)
            self.replace_core(core)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.dim, self.dtype, self.entry, self.max_rows, self.core.init_std
        saved = for_pickle(self.state_dict()), self.counting
        # As a tensor's, the device follows `map_location`.
        marker = None if self.device == _CPU else torch.empty(0, device=self.device)
        return _empty_table, (*settings, self.fields, self.padding_id, marker), saved

    def __setstate__(self, saved: tuple[Mapping[str, Any], bool]) -> None:
        state, self.counting = saved
        self.load_state_dict(state)

    def _adopt(self, core: "Table | DeviceTable") -> None:
        core.removals = self.core.removals + 1
        self.core = core
        self.log.clear()

    def _find(self, fields: Tensor, ids: Tensor) -> Tensor:
        if isinstance(self.core, Table):
            return torch.from_numpy(self.core.find(fields.numpy(), ids.numpy()))
        return self.core.rows_of(fields, ids)

    def _read(self, fields: Tensor, ids: Tensor) -> Tensor:
        found = self._find(fields, ids)
        if not isinstance(self.core, Table):
            return self.core.pages.read(found, self.core.columns["weight"])
        rows = found.numpy()
        values = self.core.rows[rows.clip(0), : self.dim]
        values[rows < 0] = 0
        return torch.from_numpy(np.ascontiguousarray(values))

    def _checked(self, field: int) -> int:
        number = whole_number("field", field, -(2**63))
        if not 0 <= number < (self.fields or 1):
            raise IndexError(f"field {number} is out of range: the table has {self.fields or 1}")
        return number

    def _keys(self, ids: Any, field: int) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        flat, shape = any_ids(ids, self.device)
        return torch.full_like(flat, self._checked(field), dtype=torch.int32), flat, shape


def _copy_to(device: torch.device, core: BaseTable) -> "DeviceTable":
    # Only here is Triton imported, which a machine without a GPU need not have.
    from manyhot.table.gpu.table import DeviceTable

    return DeviceTable(device).fill_from(core)


def as_array(name: str, value: object) -> Array:
    """A saved tensor as an array, wherever it was loaded to."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def for_pickle(tensors: Mapping[str, Tensor]) -> Mapping[str, Any]:
    """A process being spawned gets tensors as open files, which these temporaries would close."""
    spawning = get_spawning_popen() is not None
    return {name: value.numpy() for name, value in tensors.items()} if spawning else tensors


def _empty_table(
    dim: int,
    dtype: torch.dtype,
    entry: Entry | None,
    max_rows: int | None,
    init_std: float,
    fields: int | None,
    padding_id: int | None,
    marker: Tensor | None,
) -> EmbeddingTable:
    core = Table(
        {"weight": dim}, dtype=NUMPY_TYPES[dtype], entry=entry, max_rows=max_rows, init_std=init_std
    )
    table = EmbeddingTable(core, fields, padding_id)
    table.move(_CPU if marker is None else marker.device)
    return table
