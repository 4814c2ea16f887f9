"""Embedding layers that take raw 64-bit IDs and grow."""

import math
import os
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyhot.bags import check_mode
from manyhot.nn.inputs import any_ids, bagged_ids, sample_weights, single_ids
from manyhot.nn.lookup import look_up
from manyhot.nn.parameter import TableParameter
from manyhot.nn.store import TABLES_LEFT_OUT
from manyhot.nn.table import NEWER_KEYS, STATE_KEYS, EmbeddingTable
from manyhot.ops.arguments import signed_bits, whole_number
from manyhot.ragged import Ragged
from manyhot.table.backend import empty_table
from manyhot.table.entry import CountFilterEntry, Entry, ProbabilityEntry
from manyhot.table.folder import StorageFolder
from manyhot.torch_internals import OpaqueWeightModule, outside_graphs

_MAX_FIELDS = 2**24
_OPTIONAL_SETTINGS = "fields", "entry", "max_rows", "padding_id"


class TableLayer(OpaqueWeightModule):
    """A module around one table: its settings, its type and its place in `state_dict`."""

    def __init__(
        self,
        dim: int,
        *,
        fields: int | None = None,
        entry: Entry | str | None = None,
        max_rows: int | None = None,
        padding_id: int | Tensor | None = None,
        init_std: float = 0.01,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        storage: str | os.PathLike[str] | StorageFolder | None = None,
        device_rows: int | None = None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.get_default_dtype()
        entry = Entry.parse(entry) if isinstance(entry, str) else entry
        if not isinstance(entry, CountFilterEntry | ProbabilityEntry | None):
            raise TypeError(f"entry must be a CountFilterEntry or ProbabilityEntry, not {entry!r}")
        deviation: object = init_std
        if not isinstance(deviation, Real) or not 0 <= init_std < math.inf:
            raise ValueError(f"init_std must be a finite number of at least 0, not {init_std!r}")
        if fields is not None:
            fields = whole_number("fields", fields, 1, _MAX_FIELDS)
        if padding_id is not None:
            # `hash_ids` gives even a single ID as a tensor.
            number = padding_id.tolist() if isinstance(padding_id, Tensor) else padding_id
            padding_id = signed_bits("padding_id", number)
        if device_rows is not None:
            device_rows = whole_number("device_rows", device_rows, 0)
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        contents = empty_table(
            whole_number("dim", dim, 1),
            dtype,
            entry=entry,
            max_rows=None if max_rows is None else whole_number("max_rows", max_rows, 1),
            seed=signed_bits("seed", seed),
            init_std=float(init_std),
            folder=storage_folder(storage),
            device_rows=device_rows,
        )
        # This fills in torch's default device, and the number of a GPU.
        device = torch.empty(0, device=device).device
        table = EmbeddingTable(contents, device, fields, padding_id, self._features())
        self.weight = TableParameter(table)

    @classmethod
    def from_pretrained(
        cls, weight: Tensor, ids: Any = None, *, freeze: bool = False, **settings: Any
    ) -> Self:
        """A layer in which `ids`, by default 0, 1, 2 and so on, have the rows of `weight`.

        Unlike torch's, it trains unless `freeze` is set. Other keywords go to the constructor.
        """
        weight = torch.as_tensor(weight)
        if weight.dim() != 2:
            raise ValueError(f"weight must be a matrix, not of shape {tuple(weight.shape)}")
        layer = cls(weight.shape[1], **{"dtype": weight.dtype, "device": weight.device, **settings})
        ids, _ = any_ids(np.arange(len(weight)) if ids is None else ids, layer.table.device)
        if len(ids.unique()) != len(ids):
            raise ValueError("an ID occurs twice, so one of its rows would be lost")
        for field in range(layer.table.fields or 1):
            layer.table.set(ids, weight, field)
        return layer.requires_grad_(not freeze)

    def to_embedding(self, field: int = 0) -> tuple[nn.Embedding, Tensor]:
        """A copy of the field's rows as an `nn.Embedding`, and the ID of each, in rising order."""
        self.table.store.check_whole()
        ids = self.table.ids(field)
        rows = self.table.get(ids, field)
        return nn.Embedding.from_pretrained(rows, freeze=not self.weight.requires_grad), ids  # type: ignore[no-untyped-call]

    @property
    def table(self) -> EmbeddingTable:
        return self.weight.table

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    def extra_repr(self) -> str:
        settings = {name: getattr(self.table, name) for name in _OPTIONAL_SETTINGS}
        shown = [f"{name}={value}" for name, value in settings.items() if value is not None]
        return ", ".join([str(self.table.dim), *shown])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and not isinstance(value, TableParameter):
            raise TypeError("a growing table's weight cannot be replaced; use layer.table.set")
        if name == "weight" and hasattr(self, "weight"):
            self._check_shareable(value.table)
        super().__setattr__(name, value)

    def _check_shareable(self, shared: EmbeddingTable) -> None:
        """Raise if this layer's settings, which belong to its table, would be lost by sharing."""
        for name in _OPTIONAL_SETTINGS:
            own, theirs = getattr(self.table, name), getattr(shared, name)
            if own is not None and own != theirs:
                raise ValueError(
                    f"this layer has {name}={own}, but the table that it would share has "
                    f"{name}={theirs}; give the layer that owns the table the same"
                )

    def _features(self) -> tuple[str, ...]:
        """The names of the fields, for a table that is about to be made."""
        return ()

    def _convert_weight(self, convert: Callable[[Tensor], Tensor]) -> None:
        moved = convert(torch.zeros(1, dtype=self.table.dtype, device=self.table.device))
        if moved.is_cpu and moved.untyped_storage().is_shared():
            raise RuntimeError("a growing table cannot be shared between processes")
        if (moved.dtype, moved.device) != (self.table.dtype, self.table.device):
            self.weight.convert(moved.dtype, moved.device)

    def _save_weight(self, prefix: str) -> dict[str, Any]:
        if TABLES_LEFT_OUT.get():
            return {}
        return {f"{prefix}table.{name}": value for name, value in self.table.state_dict().items()}

    def _load_weight(self, state: dict[str, Any], prefix: str) -> list[str]:
        keys = {name: f"{prefix}table.{name}" for name in STATE_KEYS}
        saved = {name: state.pop(key) for name, key in keys.items() if key in state}
        lacking = [key for name, key in keys.items() if name not in saved]
        if not saved:
            return [] if TABLES_LEFT_OUT.get() else lacking
        lacking = [key for key in lacking if not key.endswith(NEWER_KEYS)]
        if lacking:
            raise ValueError(f"cannot load {prefix}table without {', '.join(lacking)}")
        try:
            self.table.load_state_dict(saved)
        except ValueError as error:
            raise ValueError(f"cannot load {prefix}table: {error}") from None
        return []


class DynamicEmbedding(TableLayer):
    """`nn.Embedding` for raw IDs: any 64-bit integer gets a row of its own when first trained on.

    Args:
        dim: the width of a row.
        fields: how many separate ID spaces there are. Input then has shape `(batch, fields)`.
        entry: when an ID earns a row; by default at once. Until then it reads as zeros.
        max_rows: an optimizer's step that ends with more rows drops the coldest, down to 90%.
        padding_id: an ID that reads as zeros and never gets a row.
        init_std: the deviation of a new row's normally distributed numbers.
        seed: decides, with field and ID, a new row; by default drawn from torch's generator.
        dtype: that of the rows and the results. With bfloat16 or float16, state is float32.
        device: the CPU or a CUDA device.
        storage: a folder on disk to keep the rows in, for a table that exceeds memory.
        device_rows: the most rows that a GPU holds. Further ones lie in the host's memory.

    >>> layer = mh.nn.DynamicEmbedding(8, entry=mh.CountFilterEntry(2))
    >>> layer(torch.tensor([2**60, -5, 2**60])).shape
    torch.Size([3, 8])
    >>> layer, layer.table.ids().tolist()
    (DynamicEmbedding(8, entry=count_filter_entry:2), [1152921504606846976])
    """

    @outside_graphs
    def forward(self, input: Tensor | Ragged, *, count: bool = True) -> Any:
        """A row for each ID: a tensor with one more axis, or a Ragged of rows.

        Without `count` the IDs are trained, but this is no occurrence of theirs.
        """
        weight = self.weight
        table = weight.table
        bagged = single_ids(input, table.fields, table)
        rows = look_up(weight, bagged, None, None, training=self.training, count=count)
        return input.with_values(rows) if isinstance(input, Ragged) else rows


class DynamicEmbeddingBag(TableLayer):
    """`nn.EmbeddingBag` for raw IDs. It takes the keywords of `DynamicEmbedding` too.

    Args:
        dim: the width of a row.
        mode: sum, mean, sqrtn (the sum over the root of the length), max, first or last.
        include_last_offset: whether `offsets` ends with the number of IDs.

    The padding ID is left out of its bag, and an empty bag gives zeros. With weights w, a mean
    divides by Σw and sqrtn by √Σw².

    >>> bag = mh.nn.DynamicEmbeddingBag(8, "mean", fields=2)
    >>> bag(mh.Ragged.from_lists([[[1, 2, 3], []], [[2], [2, 9]]])).shape
    torch.Size([2, 2, 8])
    >>> len(bag.table)
    5
    """

    def __init__(
        self, dim: int, mode: str = "sum", *, include_last_offset: bool = False, **settings: Any
    ) -> None:
        check_mode(mode)
        super().__init__(dim, **settings)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @outside_graphs
    def forward(
        self,
        input: Tensor | Ragged,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | Ragged | None = None,
        *,
        count: bool = True,
    ) -> Tensor:
        """A row for each bag. Without `count` this is no occurrence of the IDs."""
        weight = self.weight
        table = weight.table
        bagged = bagged_ids(input, offsets, table.fields, self.include_last_offset, table)
        weights = sample_weights(per_sample_weights, input, self.mode)
        return look_up(weight, bagged, self.mode, weights, training=self.training, count=count)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def storage_folder(storage: str | os.PathLike[str] | StorageFolder | None) -> StorageFolder | None:
    if storage is None or isinstance(storage, StorageFolder):
        return storage
    # A model is often built before its process group is started.
    variable = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0
    return StorageFolder(storage, dist.get_rank() if dist.is_initialized() else int(variable))
