"""What users can do with rows by ID, in a whole table or in one feature of a collection."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.nn.inputs import any_ids
from manyhot.nn.retrieval import (
    Search,
    draw,
    ids_among,
    ids_by_query,
    query_matrix,
    search_among,
    search_without,
)
from manyhot.nn.store import TableStore
from manyhot.ops.arguments import whole_number
from manyhot.table.entry import Entry
from manyhot.torch_internals import outside_graphs


class TableView(ABC):
    """Rows by ID.

    Methods take IDs as a tensor, an array or a list, of any shape, and give tensors on the table's
    device. Set `counting` to False to stop lookups from counting, as in a second pass over the
    same data.

    Once sharded, all ranks call a method together, each with any arguments it likes. `len`, `ids`,
    `nbytes`, `waiting`, `stats` and the counts of removed rows are this rank's share.
    """

    # For the layers, optimizers and checkpoints of this package.
    store: TableStore
    # The one field that this view shows, or None for all.
    _only: int | None = None

    def __len__(self) -> int:
        with self.store.lock:
            return self.store.core.size(self._only, admitted=True)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self):,} rows of {self.dim}, {self.waiting:,} IDs waiting)"
        )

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
        return self.store.step(self._only)

    @property
    def waiting(self) -> int:
        """How many IDs have a counter but no row yet."""
        with self.store.lock:
            return self.store.core.size(self._only, admitted=False)

    @property
    def nbytes(self) -> int:
        """The memory of rows, their optimizer state, counters and the index."""
        return self.store.nbytes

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
    def counts(self, ids: Any, field: int = 0) -> Tensor:
        """How often each ID has occurred in training, whether it has a row or waits for one."""
        self.check_usable()
        fields, flat, shape = self._keys(ids, field)
        with self.store.lock:
            return self.store.counts(fields, flat).view(shape)

    @outside_graphs
    def set(self, ids: Any, rows: Any, field: int = 0) -> None:
        """Give IDs these rows, whatever the entry rule. Of a repeated ID, the last row stays.

        Counts and optimizer state are kept, and `evict(min_count=...)` spares these rows from now
        on. The padding ID is passed over.
        """
        fields, flat, shape = self._keys(ids, field)
        values = torch.as_tensor(rows, dtype=self.store.real).detach()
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
            before = len(self.store.core)
            self.store.remove(fields, flat)
            return before - len(self.store.core)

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
            before = len(self.store.core)
            self.store.core.evict(idle_steps, min_count, self._only)
            return before - len(self.store.core)

    @outside_graphs
    def topk(
        self, queries: Tensor, k: int, field: int = 0, *, without: Any = None, among: Any = None
    ) -> tuple[Tensor, Tensor]:
        """The `k` greatest dot products of each query with the field's rows, and those rows' IDs.

        The best comes first. There are fewer where there are fewer rows, and no gradient.

        Args:
            queries: vectors of the rows' width, in any shape.
            k: how many to find for each.
            field: the field to search.
            without: IDs that each query leaves out: a Ragged, or a tensor with one more axis than
                the queries' own. A query that runs short ends in the padding ID, or 0, at -inf.
            among: the only IDs to search, for all queries.
        """
        self.check_usable()
        queries = torch.as_tensor(queries)
        matrix = query_matrix(queries, self.dim, self.device).detach().to(self.store.real)
        k = whole_number("k", k, 1)
        if without is not None:
            without = ids_by_query(without, tuple(queries.shape[:-1]), self.device)
        with self.store.lock, torch.autocast(self.device.type, enabled=False):
            search = self._search(among, field)
            if without is None:
                scores, ids = search(matrix, k)
            else:
                scores, ids = search_without(search, matrix, k, without, self.padding_id or 0)
        shape = (*queries.shape[:-1], scores.shape[1])
        return scores.reshape(shape), ids.reshape(shape)

    @outside_graphs
    def sample(
        self, n: int, power: float = 0.75, field: int = 0, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """`n` of the field's IDs that have a row, and the logarithm of each one's chance.

        They are drawn with replacement, in proportion to count ** power. A row that was never
        counted counts once, and the count of an ID that has stopped coming fades. The counts are
        read about once in as many steps as there are thousands of rows.
        """
        if not 0 <= power < math.inf:
            raise ValueError(f"power must be a finite number of at least 0, not {power}")
        number = self._checked(field)
        size = whole_number("n", n, 0)
        device = "cpu" if generator is None else generator.device
        shares = torch.rand(size, generator=generator, dtype=torch.float64, device=device)
        with self.store.lock:
            ids, logarithms = draw(self.store, number, power, shares.numpy(force=True))
        log_chances = torch.from_numpy(logarithms).to(self.device, self.store.real)
        return torch.from_numpy(ids).to(self.device), log_chances

    @outside_graphs
    def changes(self, since: int) -> dict[str, Tensor]:
        """A delta: what `apply` needs to bring a copy from when `step` was `since` up to date.

        It is a flat dict of CPU tensors, as safetensors takes, and has no optimizer state.
        """
        with self.store.lock:
            arrays = self.store.changes(whole_number("since", since, 0, self.step), self._only)
        return saved_tensors(arrays, self.dtype)

    @outside_graphs
    def apply(self, delta: Mapping[str, Tensor]) -> None:
        """Take over another table's `changes`, or raise ValueError and change nothing."""
        arrays = {name: saved_array(name, value) for name, value in delta.items()}
        with self.store.lock:
            self.store.apply(arrays, self._only)

    @outside_graphs
    def reserve(self, rows: int) -> None:
        """Make room for this many rows in the whole table, as a captured CUDA graph needs."""
        with self.store.lock:
            self.store.reserve(whole_number("rows", rows, 0))

    def stats(self) -> dict[str, int]:
        """Counts since the table was made or loaded.

        `lookups` is the occurrences of IDs, in evaluation too, and `hits` those that found a row
        already there. `admitted` and `evicted` are the rows that came and went, in any way.
        """
        with self.store.lock:
            return self.store.stats(self._only)

    @abstractmethod
    def check_usable(self) -> None:
        """Raise if reading rows now would give a wrong result in silence."""

    @abstractmethod
    def _checked(self, field: int) -> int:
        """The number under which the table keeps this field of the view."""

    def _search(self, among: Any, field: int) -> Search:
        if among is None:
            return functools.partial(self.store.top_k, field=self._checked(field))
        fields, distinct, _ = self._keys(torch.unique(ids_among(among, self.device)), field)
        return search_among(self.store, fields, distinct)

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


def saved_tensors(arrays: Mapping[str, Array], dtype: torch.dtype) -> dict[str, Tensor]:
    """A snapshot's arrays as tensors, with the weights in the type of the table's rows."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return tensors | {"weight": tensors["weight"].to(dtype)}
