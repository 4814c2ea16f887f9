"""What `layer.table` is: the rows of an embedding layer, by ID."""

from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from manyhot.nn.store import HEADER, TableStore, completed
from manyhot.nn.view import TableView, saved_array, saved_tensors
from manyhot.ops.arguments import whole_number
from manyhot.table.backend import empty_table
from manyhot.table.cpu.table import Table
from manyhot.table.deltas import own_share
from manyhot.table.entry import Entry
from manyhot.table.snapshot import SNAPSHOT_NAMES, integers_of, restore_snapshot, take_snapshot
from manyhot.torch_internals import times_written

STATE_KEYS = (*SNAPSHOT_NAMES, *HEADER, "canary")
# A state dict of format version 1 lacks these.
NEWER_KEYS = ("given", "counting", "last_removal", "canary")
# No float holds this number, so it shows whether a state dict's integers went through arithmetic.
_CANARY = 2**62 + 1
# The index keeps a field's number plus one as an int32.
_FIELDS_FOR_NAMES = 2**31 - 2
_NO_AVERAGING = (
    "Its IDs cannot be averaged: average only the dense parameters, from mh.split_parameters(model)"
)


class EmbeddingTable(TableView):
    """The rows of a `DynamicEmbedding` or `DynamicEmbeddingBag`.

    >>> table = mh.nn.DynamicEmbedding(2).table
    >>> table.set([7, -1], torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    >>> table.ids().tolist(), table.get([7, 8]).tolist()
    ([-1, 7], [[1.0, 2.0], [0.0, 0.0]])
    """

    # Gives the parameter that stands for this table. A strong reference would make a cycle.
    parameter: Callable[[], Tensor | None]

    def __init__(
        self,
        contents: Table,
        device: torch.device,
        fields: int | None,
        padding_id: int | None,
        features: tuple[str, ...] = (),
    ) -> None:
        self.fields = fields
        # In a collection, the name of each field.
        self.features = tuple(sorted(features, key=field_of))
        numbers = [*map(field_of, self.features)] or range(fields or 1)
        self.store = TableStore(contents, device, np.array(numbers, np.int32), padding_id)
        self.lr_scales: dict[int, float] = {}
        # That of the last `state_dict`, which shows if the copy was taken for the table itself.
        self._canary: Tensor | None = None

    @property
    def lr_scale(self) -> float:
        return 1.0

    @lr_scale.setter
    def lr_scale(self, scale: float) -> None:
        raise AttributeError(
            "only a collection's features have an lr_scale; "
            "give this layer a parameter group with an lr of its own"
        )

    def check_usable(self) -> None:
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

        IDs that stay keep their optimizer state. Once sharded, each rank takes its own IDs.
        """
        arrays = {name: saved_array(name, state[name]) for name in STATE_KEYS if name in state}
        canary = arrays.get("canary", np.array(_CANARY))
        if canary.dtype != np.int64 or canary.tolist() != _CANARY:
            raise ValueError(f"its values have been through arithmetic. {_NO_AVERAGING}")
        header = completed(integers_of(arrays, [name for name in HEADER if name in arrays]))
        # In format version 1, only `set` made rows without a count.
        arrays.setdefault("given", arrays["counts"] == 0)
        contents = self.store.blank(header)
        restore_snapshot(contents, own_share(arrays, self.store.ranks), self.store.fields)
        with self.store.lock:
            self.store.load(contents, header)
        self._canary = None

    def _copy_state(self) -> dict[str, Tensor]:
        self.store.check_whole()
        with self.store.lock:
            header = {name: np.array(x, np.int64) for name, x in self.store.header().items()}
            arrays = take_snapshot(self.store.core) | header
        return saved_tensors(arrays, self.dtype)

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
            self.features,
            self.lr_scales,
            self.store.core.device_rows,
        )
        return _empty_table, settings, (for_pickle(self._copy_state()), self.counting)

    def __setstate__(self, saved: tuple[Mapping[str, Any], bool]) -> None:
        state, counting = saved
        self.load_state_dict(state)
        self.counting = counting

    def _checked(self, field: int) -> int:
        number = whole_number("field", field, -(2**63))
        if not 0 <= number < len(self.store.fields):
            raise IndexError(f"field {number} is out of range: the table has {self.fields or 1}")
        return int(self.store.fields[number])


def field_of(feature: str) -> int:
    """A named feature's field. It depends on no other feature, so those can come and go.

    Checkpoints rely on it, so it never changes.
    """
    return xxhash.xxh3_64_intdigest(feature.encode()) % _FIELDS_FOR_NAMES


def for_pickle(tensors: Mapping[str, Tensor]) -> Mapping[str, Any]:
    """The tensors, or arrays for a process that is being spawned.

    That would get tensors as open files, which these temporaries would close.
    """
    if get_spawning_popen() is None:
        return tensors
    return {name: saved_array(name, value) for name, value in tensors.items()}


def _empty_table(
    dim: int,
    dtype: torch.dtype,
    entry: Entry | None,
    max_rows: int | None,
    init_std: float,
    fields: int | None,
    padding_id: int | None,
    marker: Tensor | None,
    features: tuple[str, ...] = (),
    lr_scales: Mapping[int, float] | None = None,
    device_rows: int | None = None,
) -> EmbeddingTable:
    """What a pickle calls, by this name and with these arguments."""
    contents = empty_table(
        dim, dtype, entry=entry, max_rows=max_rows, init_std=init_std, device_rows=device_rows
    )
    device = torch.device("cpu") if marker is None else marker.device
    table = EmbeddingTable(contents, device, fields, padding_id, features)
    table.lr_scales.update(lr_scales or {})
    return table
