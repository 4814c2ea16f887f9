"""A growing, collision-free table whose index and rows lie on a device."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import COUNT, NO_ROW, SLOT
from manyhot.kernels.gpu import index
from manyhot.kernels.gpu.distinct import Distinct, find_distinct
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.base import MAX_IDS, BaseTable, lay_out
from manyhot.table.cpu.eviction import coldest
from manyhot.table.gpu import eviction
from manyhot.table.gpu.eviction import member, of_kind
from manyhot.table.gpu.pages import Pages

# A block of threads searches until its longest run ends, so runs must be shorter than on the CPU.
_MAX_LOAD, _LOAD_AFTER_GROWTH = 0.6, 0.35
_MIN_SLOTS = 256
_BYTES_PER_PIECE = 64 << 20


class Found(NamedTuple):
    """The distinct IDs of a lookup, with their rows. `rowless` of those are negative."""

    fields: Tensor
    ids: Tensor
    rows: Tensor
    rowless: int


class DeviceTable(BaseTable):
    """It admits the IDs that a `Table` would, and starts them from the same rows.

    Its rows have no holes: a removal moves the last rows into them, and builds the index anew.
    Which slot an ID takes depends on timing, and nothing else depends on that.
    """

    def __init__(self, device: torch.device) -> None:
        """It is blank until `fill_from` gives it another table's settings and contents."""
        super().__init__({"weight": 1}, None, None, 0, 0.0)
        self.pages = Pages(1, torch.float32, device)
        self._slots = _empty_index(0, device)
        self._rows_used = self._slots_used = 0
        self._template = self._new_row(self.columns, self.initial, self.pages)

    def __len__(self) -> int:
        return self._rows_used

    @property
    def device(self) -> torch.device:
        return self._slots.device

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"f{self.pages.dtype.itemsize}")

    @property
    def waiting(self) -> int:
        return self._slots_used - self._rows_used

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + self.pages.nbytes

    @property
    def rows(self) -> Array:
        """A copy of all rows on the host."""
        numbers, whole = torch.arange(len(self), device=self.device), slice(0, self._width)
        return np.concatenate(
            [self.pages.read(x, whole).cpu().numpy() for x in self._pieces(numbers)]
        )

    @property
    def _width(self) -> int:
        return sum(self.widths.values())

    def rows_of(self, fields: Tensor, ids: Tensor, padding_id: int | None = None) -> Tensor:
        """Look IDs up, change nothing and wait for nothing."""
        return index.find(self._slots, fields, ids, padding_id)

    def ids_of(self, field: int) -> Tensor:
        chosen = (member(self._slots, index.TAG) == field + 1) & of_kind(self._slots, admitted=True)
        return self._slots[:, 0][chosen].sort().values

    def look_up(
        self, distinct: Distinct, repeats: Tensor, action: int, padding_id: int | None
    ) -> Found:
        """One lookup, as `Table.look_up`. It waits for the device once."""
        admission = index.Admission(*self._entry_terms(), self.seed, self.lookups)
        found = self._touch(distinct, repeats, action, padding_id, admission)
        self.lookups += action == COUNT
        return found

    def set_weights(self, fields: Tensor, ids: Tensor, values: Tensor, field_count: int) -> None:
        """Give IDs these rows, uncounted. Of a repeated ID, the last stays."""
        distinct = find_distinct(fields, ids, field_count)
        found = self._touch(distinct, torch.zeros_like(ids), COUNT, None, index.Admission(0))
        last = distinct.order[distinct.starts[1 : len(found.rows) + 1] - 1]
        self.pages.write(found.rows, 0, values[last])

    def remove(self, fields: Tensor, ids: Tensor) -> None:
        places = index.find(self._slots, fields, ids, None, places=True)
        self._drop_places(places[places >= 0])

    def evict(self, idle_steps: int | None, min_count: int | None) -> None:
        first_step = 0 if idle_steps is None else self.step - idle_steps
        self._drop(eviction.idle_or_rare(self._slots, first_step, min_count or 0))

    def enforce_max_rows(self, ranks: Ranks = SINGLE_PROCESS) -> None:
        for admitted, size in ((True, len(self)), (False, self.waiting)):
            if self.max_rows is None or not (excess := self._excess(ranks.total(size))):
                continue
            if ranks is SINGLE_PROCESS:
                self._drop_places(eviction.coldest(self._slots, admitted, excess))
            else:
                slots = np.concatenate(list(self.slots(admitted=admitted)))
                self.remove(*map(self._uploaded, coldest(slots, admitted, size, excess, ranks)))

    def change_columns(
        self,
        columns: Mapping[str, int],
        initial: Mapping[str, float],
        dtype: DTypeLike | None = None,
    ) -> None:
        """The old rows stay until all are copied, so that a lack of memory loses nothing."""
        spans, initial = lay_out(columns), self._initial_for(columns, initial)
        pages = Pages(sum(columns.values()), _torch_type(dtype or self.dtype), self.device)
        pages.reserve(len(self))
        template = self._new_row(spans, initial, pages)
        for rows in self._pieces(torch.arange(len(self), device=self.device)):
            values = template.repeat(len(rows), 1)
            for name in spans.keys() & self.columns.keys():
                values[:, spans[name]] = self.pages.read(rows, self.columns[name])
            pages.write(rows, 0, values)
        self.pages, self.columns, self.initial, self._template = pages, spans, initial, template

    def find(self, fields: Array, ids: Array) -> Array:
        return self.rows_of(self._uploaded(fields), self._uploaded(ids)).numpy(force=True)

    def slots(self, *, admitted: bool) -> Iterator[Array]:
        for piece in self._pieces(self._slots):
            chosen = piece[of_kind(piece, admitted=admitted)]
            yield chosen.numpy(force=True).reshape(-1).view(SLOT)

    def read(self, slots: Array, column: str) -> Array:
        span = self.columns[column]
        values = np.empty((len(slots), span.stop - span.start), self.dtype)
        pieces = self._pieces(self._uploaded(slots["row"].astype(np.int64)))
        for rows, out in zip(pieces, self._pieces(torch.from_numpy(values)), strict=True):
            out.copy_(self.pages.read(rows, span))
        return values

    def write(self, rows: Array, column: str, values: Array) -> None:
        step = self._piece_length()
        for at in range(0, len(rows), step):
            numbers, piece = (self._uploaded(x[at : at + step]) for x in (rows, values))
            self.pages.write(numbers, self.columns[column].start, piece)

    def reserve(self, rows: int, waiting: int = 0) -> None:
        if rows + waiting > MAX_IDS:
            raise MemoryError(f"a table holds at most {MAX_IDS:,} IDs")
        if rows + waiting > len(self._slots) * _MAX_LOAD:
            slots = _empty_index(rows + waiting, self.device)
            index.place_all(self._slots, slots)
            self._slots = slots
        self.pages.reserve(rows)

    def restore(self, part: Mapping[str, Array]) -> None:
        """The part is trusted. Input from outside goes into a `Table` first, which checks it."""
        size, first, has_rows = len(part["id"]), len(self), self.columns.keys() <= part.keys()
        slots = np.empty(size, SLOT)
        slots["id"], slots["tag"] = part["id"], part["field"] + 1
        slots["count"], slots["step"] = part["count"], part["step"]
        slots["row"] = np.arange(first, first + size) if has_rows else NO_ROW
        self.reserve(first + size * has_rows, self.waiting + size * (not has_rows))
        for name in self.columns if has_rows else ():
            self.write(np.arange(first, first + size), name, part[name])
        index.place_all(self._uploaded(slots.view(np.int64).reshape(-1, index.WORDS)), self._slots)
        self._slots_used += size
        self._rows_used += size * has_rows

    def _touch(
        self,
        distinct: Distinct,
        repeats: Tensor,
        action: int,
        padding_id: int | None,
        admission: index.Admission,
    ) -> Found:
        keys = distinct.fields, distinct.ids, repeats, distinct.in_use
        rows, needs, totals = index.touch(
            self._slots, keys, padding_id, action, self.step, admission
        )
        count, new_slots, new_rows, rowless = totals.tolist()
        fields, ids, rows, needs = (x[:count] for x in (distinct.fields, distinct.ids, rows, needs))
        if new_slots or new_rows:
            first = len(self)
            self.reserve(first + new_rows, self.waiting + new_slots - new_rows)
            # Rows first, and sizes before slots: whatever fails, no ID has a row that is unset.
            if new_rows:
                new = torch.nonzero_static(needs >= index.NEEDS_ROW, size=new_rows).flatten()
                self._draw_rows(fields[new], ids[new], first)
            self._slots_used += new_slots
            self._rows_used += new_rows
            index.claim(self._slots, fields, ids, needs)
            index.admit(self._slots, (fields, ids, repeats), needs, self.step, first, rows)
        return Found(fields, ids, rows, rowless)

    def _draw_rows(self, fields: Tensor, ids: Tensor, first: int) -> None:
        target = self.pages.source(torch.arange(first, first + len(ids), device=self.device))
        drawn = next(iter(self.columns.values())).stop if self.init_std else 0
        index.draw_rows(target, fields, ids, self._template, drawn, self.seed, self.init_std)

    def _drop_places(self, places: Tensor) -> None:
        if len(places):
            dropped = torch.zeros(len(self._slots), dtype=torch.bool, device=self.device)
            self._drop(dropped.index_fill_(0, places, True))

    def _drop(self, dropped: Tensor) -> None:
        kept = self._slots[~dropped & (member(self._slots, index.TAG) != 0)]
        if len(kept) == self._slots_used:
            return
        slots = _empty_index(len(kept), self.device)
        rows = member(kept, index.ROW)
        size = int((rows >= 0).sum())
        free = torch.ones(size + 1, dtype=torch.bool, device=self.device)
        free.index_fill_(0, torch.where((rows >= 0) & (rows < size), rows, size).long(), False)
        holes, moving = free[:size].nonzero().flatten(), (rows >= size).nonzero().flatten()
        whole = slice(0, self._width)
        for old, new in zip(self._pieces(rows[moving].long()), self._pieces(holes), strict=True):
            self.pages.write(new, 0, self.pages.read(old, whole))
        rows[moving] = holes.int()
        index.place_all(kept, slots)
        self.removals += size != len(self)
        self._slots, self._slots_used, self._rows_used = slots, len(kept), size
        self.pages.trim(size)

    def _new_row(
        self, spans: Mapping[str, slice], initial: Mapping[str, float], pages: Pages
    ) -> Tensor:
        numbers = [
            initial.get(name, 0.0) for name, x in spans.items() for _ in range(x.start, x.stop)
        ]
        return torch.tensor(numbers, dtype=pages.dtype, device=pages.device)

    def _piece_length(self) -> int:
        return max(_BYTES_PER_PIECE // max(self.pages.row_bytes, SLOT.itemsize), 1)

    def _pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self._piece_length())  # type: ignore[no-untyped-call, no-any-return]

    def _uploaded(self, array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)


def _empty_index(ids: int, device: torch.device) -> Tensor:
    # A home is found by a product of two 32-bit numbers.
    capacity = min(max(int(ids / _LOAD_AFTER_GROWTH), _MIN_SLOTS), 2**32 - 1)
    return torch.zeros(capacity, index.WORDS, dtype=torch.int64, device=device)


def _torch_type(dtype: DTypeLike) -> torch.dtype:
    return torch.float32 if np.dtype(dtype) == np.float32 else torch.float64
