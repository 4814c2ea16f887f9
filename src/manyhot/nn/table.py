"""What `layer.table` is: the rows of an embedding layer, by ID."""

from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.nn.inputs import any_ids, whole_number
from manyhot.nn.store import HEADER, TableStore, completed
from manyhot.table.backend import NUMPY_TYPES
from manyhot.table.cpu.table import Table
from manyhot.table.entry import Entry
from manyhot.table.snapshot import SNAPSHOT_NAMES, restore_snapshot, take_snapshot
from manyhot.torch_internals import outside_graphs, times_written

STATE_KEYS = (*SNAPSHOT_NAMES, *HEADER, "canary")
# A state dict of format version 1 lacks these.
NEWER_KEYS = ("given", "counting", "canary")
# No float holds this number, so it shows whether a state dict's integers went through arithmetic.
_CANARY = 2**62 + 1
_NO_AVERAGING = (
    "Its IDs cannot be averaged: average only the dense parameters, from mh.split_parameters(model)"
)


class EmbeddingTable:
    """The rows of a `DynamicEmbedding` or `DynamicEmbeddingBag`.

    Methods take IDs as a tensor, an array or a list, of any shape, and give tensors on the table's
    device. Set `counting` to False to stop lookups from counting, as in a second pass over the
    same data.

    Once sharded, all ranks call a method that takes IDs together, each with any IDs it likes.
    `len`, `ids`, `nbytes`, `waiting` and the counts of removed rows are this rank's share.

    >>> table = mh.nn.DynamicEmbedding(2).table
    >>> table.set([7, -1], torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    >>> table.ids().tolist(), table.get([7, 8]).tolist()
    ([-1, 7], [[1.0, 2.0], [0.0, 0.0]])
    """

    def __init__(
        self, contents: Table, device: torch.device, fields: int | None, padding_id: int | None
    ) -> None:
        self.fields = fields
        # For the layers, optimizers and checkpoints of this package.
        self.store = TableStore(contents, device, fields or 1, padding_id)
        # That of the last `state_dict`, which shows if the copy was taken for the table itself.
        self._canary: Tensor | None = None

    def __len__(self) -> int:
        return len(self.store.core)

    def __repr__(self) -> str:
        return f"EmbeddingTable({len(self):,} rows of {self.dim}, {self.waiting:,} IDs waiting)"

    @property
    def dim(self) -> int:
        return self.store.dim

    @property
    def dtype(self) -> torch.dtype:
        return self.store.dtype

    @property
    def device(self) -> torch.device:
        return self.store.backend.device

    @property
    def entry(self) -> Entry | None:
        return self.store.core.entry

    @property
    def max_rows(self) -> int | None:
        return self.store.core.max_rows

    @property
    def padding_id(self) -> int | None:
        return self.store.padding_id

    @property
    def init_std(self) -> float:
        return self.store.core.init_std

    @property
    def counting(self) -> bool:
        return self.store.counting

    @counting.setter
    def counting(self, counting: bool) -> None:
        self.store.counting = bool(counting)

    @property
    def step(self) -> int:
        """The number of optimizer steps so far, by which IDs age."""
        return self.store.core.step

    @property
    def waiting(self) -> int:
        """How many IDs have a counter but no row yet."""
        return self.store.core.waiting

    @property
    def nbytes(self) -> int:
        """The memory of rows, their optimizer state, counters and the index."""
        return self.store.core.nbytes

    @outside_graphs
    def ids(self, field: int = 0) -> Tensor:
        """The field's IDs that have a row, in rising order."""
        with self.store.lock:
            return self.store.backend.ids(self._checked(field))

    @outside_graphs
    def contains(self, ids: Any, field: int = 0) -> Tensor:
        """Whether each ID has a row."""
        self.check_usable()
        fields, flat, shape = self._keys(ids, field)
        with self.store.lock:
            return (self.store.find(fields, flat) >= 0).view(shape)

    @outside_graphs
    def get(self, ids: Any, field: int = 0) -> Tensor:
        """A copy of each ID's row, or zeros where it has none. Nothing is counted."""
        self.check_usable()
        fields, flat, shape = self._keys(ids, field)
        with self.store.lock:
            return self.store.read(fields, flat).view(*shape, self.dim)

    @outside_graphs
    def set(self, ids: Any, rows: Any, field: int = 0) -> None:
        """Give IDs these rows, whatever the entry rule. Of a repeated ID, the last row stays.

        Counts and optimizer state are kept, and `evict(min_count=...)` spares these rows from now
        on. The padding ID is passed over.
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
            fields, flat, matrix = (x[kept] for x in (fields, flat, matrix))
        with self.store.lock:
            self.store.write(fields, flat, matrix)

    @outside_graphs
    def remove(self, ids: Any, field: int = 0) -> int:
        """Forget these IDs' rows, state and counts. Returns how many rows went."""
        fields, flat, _ = self._keys(ids, field)
        with self.store.lock:
            before = len(self)
            self.store.remove(fields, flat)
            return before - len(self)

    @outside_graphs
    def evict(self, idle_steps: int | None = None, min_count: int | None = None) -> int:
        """Forget cold IDs, waiting ones too, in all fields. Returns how many rows went.

        An ID goes if no training lookup held it in the last `idle_steps` optimizer steps or since,
        or if it has been counted, but fewer than `min_count` times, and its row is not from `set`.
        """
        if idle_steps is None and min_count is None:
            raise ValueError("give idle_steps, min_count or both")
        if idle_steps is not None:
            idle_steps = whole_number("idle_steps", idle_steps, 0)
        if min_count is not None:
            min_count = whole_number("min_count", min_count, 0)
        with self.store.lock:
            before = len(self)
            self.store.core.evict(idle_steps, min_count)
            return before - len(self)

    def check_usable(self) -> None:
        """Raise if reading rows now would give a wrong result in silence."""
        if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError(
                "a growing table cannot be traced or exported, since the example's rows would "
                "become constants; export mh.freeze(model) instead"
            )
        self._check_canary()

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the weights, counts and ages. Optimizers save their own state."""
        self._check_canary()
        state = self._copy_state()
        with torch.inference_mode(False):
            self._canary = state["canary"] = torch.tensor(_CANARY, device="cpu")
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace all rows, or raise ValueError and change nothing.

        IDs that stay keep their optimizer state.
        """
        self.store.check_whole()
        arrays = {name: saved_array(name, state[name]) for name in STATE_KEYS if name in state}
        canary = arrays.get("canary", np.array(_CANARY))
        if canary.dtype != np.int64 or canary.tolist() != _CANARY:
            raise ValueError(f"its values have been through arithmetic. {_NO_AVERAGING}")
        numbers = {name: arrays[name] for name in HEADER if name in arrays}
        if any(x.shape or x.dtype != np.int64 for x in numbers.values()):
            raise ValueError(f"each of {', '.join(HEADER)} must be one integer")
        header = completed({name: int(x) for name, x in numbers.items()})
        # In format version 1, only `set` made rows without a count.
        arrays.setdefault("given", arrays["counts"] == 0)
        contents = self.store.blank(header)
        restore_snapshot(contents, arrays, self.store.fields)
        with self.store.lock:
            self.store.load(contents, header)
        self._canary = None

    def _copy_state(self) -> dict[str, Tensor]:
        self.store.check_whole()
        with self.store.lock:
            header = {name: np.array(x, np.int64) for name, x in self.store.header().items()}
            arrays = take_snapshot(self.store.core) | header
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _check_canary(self) -> None:
        if self._canary is not None and times_written(self._canary):
            self._canary = None
            raise RuntimeError(
                "a table's state_dict was changed in place, but it is a copy, so the table has "
                f"not changed; to copy rows, call load_state_dict. {_NO_AVERAGING}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # As a tensor, the device follows `map_location`.
        marker = torch.empty(0, device=self.device)
        settings = (
            self.dim,
            self.dtype,
            self.entry,
            self.max_rows,
            self.init_std,
            self.fields,
            self.padding_id,
            marker,
        )
        return _empty_table, settings, (for_pickle(self._copy_state()), self.counting)

    def __setstate__(self, saved: tuple[Mapping[str, Any], bool]) -> None:
        state, counting = saved
        self.load_state_dict(state)
        self.counting = counting

    def _checked(self, field: int) -> int:
        number = whole_number("field", field, -(2**63))
        if not 0 <= number < self.store.fields:
            raise IndexError(f"field {number} is out of range: the table has {self.store.fields}")
        return number

    def _keys(self, ids: Any, field: int) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """The fields and the IDs as vectors, and the shape in which the IDs came."""
        flat, shape = any_ids(ids, self.device)
        return torch.full_like(flat, self._checked(field), dtype=torch.int32), flat, shape


def saved_array(name: str, value: object) -> Array:
    """A saved tensor as an array, wherever it was loaded to."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def for_pickle(tensors: Mapping[str, Tensor]) -> Mapping[str, Any]:
    """The tensors, or arrays for a process that is being spawned.

    That would get tensors as open files, which these temporaries would close.
    """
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
    """What a pickle calls, by this name and with these arguments."""
    contents = Table(
        {"weight": dim}, dtype=NUMPY_TYPES[dtype], entry=entry, max_rows=max_rows, init_std=init_std
    )
    device = torch.device("cpu") if marker is None else marker.device
    return EmbeddingTable(contents, device, fields, padding_id)
