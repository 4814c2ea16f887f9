"""A growing, collision-free table whose index and rows lie on a GPU."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import ADMIT, COUNT, GIVEN, MAX_SEEN, READ, SLOT
from manyhot.kernels.gpu import embedding, index
from manyhot.kernels.gpu.distinct import SortedIds
from manyhot.kernels.gpu.pooling import Source
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.backend import NUMPY_TYPES, TORCH_TYPES, weight_type
from manyhot.table.base import BaseTable, Removed, cells_in, check_size, lay_out, slots_of
from manyhot.table.cpu.eviction import coldest
from manyhot.table.gpu.eviction import coldest_places, idle_or_rare, in_field, member, of_kind
from manyhot.table.gpu.storage import Pages
from manyhot.table.gpu.streams import Readback, retire

# A block of threads searches until its longest run ends, so runs must be shorter than on the CPU.
_MAX_LOAD = 0.6
_LOAD_AFTER_GROWTH = 0.35
_MIN_SLOTS = 256
# A home is found by a product of two 32-bit numbers.
_MAX_SLOTS = 2**32 - 1
_BYTES_PER_PIECE = 64 << 20


class Search(NamedTuple):
    """A lookup that has met the index, but has yet to admit its new IDs.

    `rows` and `needs` are as `index.touch` gives them, and so are the `totals`.
    """

    distinct: SortedIds
    repeats: Tensor
    rows: Tensor
    needs: Tensor
    totals: Readback


class GpuTable(BaseTable):
    """A table on a GPU. It admits the IDs that a `Table` would, and gives them the same rows.

    Its rows have no holes: a removal moves the last rows into them, and builds the index anew.
    Which slot an ID takes depends on timing, and nothing else depends on that.
    """

    def __init__(self, device: torch.device) -> None:
        """It is blank until `fill_from` gives it another table's settings and contents."""
        super().__init__({"weight": 1}, entry=None, max_rows=None, seed=0, init_std=0.0)
        self.pages = Pages(1, torch.float32, device)
        self._slots = _empty_index(0, device)
        self._rows_used = 0
        self._slots_used = 0
        # Whether the last search gave any ID a row.
        self.is_growing = True
        self._template = _new_row(self.columns, self.initial, self.pages)

    def __len__(self) -> int:
        return self._rows_used

    @property
    def device(self) -> torch.device:
        return self._slots.device

    @property
    def dtype(self) -> np.dtype:
        return NUMPY_TYPES[self.pages.dtype]

    @property
    def waiting(self) -> int:
        return self._slots_used - self._rows_used

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + self.pages.nbytes

    @property
    def next_row(self) -> int:
        return self._rows_used

    def rows_of(self, fields: Tensor, ids: Tensor, padding_id: int | None = None) -> Tensor:
        """Look IDs up, change nothing and wait for nothing."""
        return index.find(self._slots, fields, ids, padding_id)

    def counts(self, fields: Tensor, ids: Tensor) -> Tensor:
        places = index.find(self._slots, fields, ids, None, places=True)
        return (member(self._slots, index.SEEN)[places] & MAX_SEEN).long() * (places >= 0)

    def weights(self, rows: Tensor) -> Tensor:
        """A copy of these rows' weights, with zeros for a negative row."""
        source = self.weight_source(rows)
        out = source.memory.new_empty(len(rows), self.widths["weight"])
        embedding.gather(source, out)
        return out

    def weight_source(self, rows: Tensor) -> Source:
        """These rows, in the type of their weights."""
        return self.pages.source_as(rows, weight_type(self))

    def set_weights(self, rows: Tensor, weights: Tensor) -> None:
        """The rows must be distinct."""
        embedding.scatter(weights.to(weight_type(self)).contiguous(), self.weight_source(rows))

    def members(self, field: int) -> tuple[Tensor, Tensor]:
        """The field's IDs that have a row, in rising order, and their rows."""
        slots = self._slots[in_field(self._slots, field) & of_kind(self._slots, admitted=True)]
        ids, order = slots[:, 0].sort()
        return ids, member(slots, index.ROW)[order].long()

    def search(
        self, distinct: SortedIds, repeats: Tensor, action: int, padding_id: int | None
    ) -> Search:
        """With `finish`, as `Table.look_up`. Nothing else may change the table between the two."""
        min_count, chance = self._entry_terms()
        if self._admits_uncounted(action):
            action = COUNT
            repeats = torch.zeros_like(repeats)
        if action == ADMIT:
            action = ADMIT if (min_count, chance) == (0, 1) else READ
            repeats = torch.zeros_like(repeats)
        admission = index.Admission(min_count, chance, self.seed, self.lookups)
        found = self._touch(distinct, repeats, action, padding_id, admission)
        self.lookups += action == COUNT
        return found

    def finish(self, search: Search) -> tuple[Tensor, int]:
        """Wait once, and admit new IDs. Returns each distinct ID's row, and how many have none."""
        distinct, repeats, rows, needs, totals = search
        count, new_slots, new_rows, rowless = totals.wait()
        self.is_growing = new_rows > 0
        rows = rows[:count]
        if new_slots or new_rows:
            fields = distinct.fields[:count]
            ids = distinct.ids[:count]
            needs = needs[:count]
            first = len(self)
            self.reserve(first + new_rows, self.waiting + new_slots - new_rows)
            # Rows first, and sizes before slots: whatever fails, no ID has a row that is unset.
            if new_rows:
                new = torch.nonzero_static(needs >= index.NEEDS_ROW, size=new_rows).flatten()
                self._draw_rows(fields[new], ids[new], first)
            self._slots_used += new_slots
            self._rows_used += new_rows
            index.claim(self._slots, fields, ids, needs)
            index.admit(self._slots, fields, ids, repeats, needs, self.step, first, rows)
        return rows, rowless

    def insert(self, distinct: SortedIds) -> Tensor:
        """Give every ID a row, whatever the entry rule, without counting it."""
        never = torch.zeros_like(distinct.ids)
        rows, _ = self.finish(
            self._touch(distinct, never, COUNT, None, index.Admission(min_count=0))
        )
        return rows

    def mark_given(self, fields: Tensor, ids: Tensor) -> None:
        """Note that the rows of these distinct admitted IDs came from outside."""
        places = index.find(self._slots, fields, ids, None, places=True)
        # As an int32, that bit is the sign.
        member(self._slots, index.SEEN)[places] |= -GIVEN

    def refresh(self, fields: Tensor, ids: Tensor) -> None:
        """Mark these admitted IDs as seen at this step."""
        places = index.find(self._slots, fields, ids, None, places=True)
        member(self._slots, index.STEP).index_fill_(0, places, self.step)

    def remove(self, fields: Array, ids: Array) -> None:
        self.remove_tensors(self._uploaded(fields), self._uploaded(ids))

    def remove_tensors(self, fields: Tensor, ids: Tensor) -> None:
        places = index.find(self._slots, fields, ids, None, places=True)
        self._drop_places(places[places >= 0])

    def evict(
        self, idle_steps: int | None, min_count: int | None, field: int | None = None
    ) -> None:
        first_step = 0 if idle_steps is None else self.step - idle_steps
        self._drop(
            idle_or_rare(self._slots, first_step, min_count or 0) & in_field(self._slots, field)
        )

    def change_columns(
        self,
        columns: Mapping[str, int],
        initial: Mapping[str, float],
        dtype: DTypeLike | None = None,
    ) -> None:
        """The old rows stay until all are copied, so that a lack of memory loses nothing."""
        spans = lay_out(columns, self.half)
        initial = self._initial_for(columns, initial)
        row_type = self.pages.dtype if dtype is None else TORCH_TYPES[np.dtype(dtype)]
        pages = Pages(cells_in(spans), row_type, self.device)
        pages.reserve(len(self))
        template = _new_row(spans, initial, pages)
        for rows in self._pieces(torch.arange(len(self), device=self.device)):
            values = template.repeat(len(rows), 1)
            for name in spans.keys() & self.columns.keys():
                values[:, spans[name]] = self.pages.read(rows, self.columns[name])
            pages.write(rows, 0, values)
        self.pages.retire()
        retire(self._template)
        self.pages = pages
        self.widths = dict(columns)
        self.columns = spans
        self.initial = initial
        self._template = template

    def find(self, fields: Array, ids: Array) -> Array:
        return self.rows_of(self._uploaded(fields), self._uploaded(ids)).numpy(force=True)

    def slots(self, *, admitted: bool, since: int = 0, field: int | None = None) -> Iterator[Array]:
        for piece in self._pieces(self._slots):
            chosen = of_kind(piece, admitted=admitted) & in_field(piece, field)
            yield _downloaded(piece[chosen & ~idle_or_rare(piece, since, 0)])

    def read(self, slots: Array, column: str) -> Array:
        span = self.columns[column]
        values = np.empty((len(slots), span.stop - span.start), self.dtype)
        pieces = self._pieces(self._uploaded(slots["row"].astype(np.int64)))
        for rows, out in zip(pieces, self._pieces(torch.from_numpy(values)), strict=True):
            out.copy_(self.pages.read(rows, span))
        return self._unpacked(column, values)

    def write(self, rows: Array, column: str, values: Array) -> None:
        length = self._piece_length()
        for start in range(0, len(rows), length):
            piece = slice(start, start + length)
            numbers = self._uploaded(rows[piece])
            cells = self._uploaded(self._packed(column, values[piece]))
            self.pages.write(numbers, self.columns[column].start, cells)

    def reserve(self, rows: int, waiting: int = 0) -> None:
        check_size(rows + waiting)
        if rows + waiting > len(self._slots) * _MAX_LOAD:
            slots = _empty_index(rows + waiting, self.device)
            index.place_all(self._slots, slots)
            retire(self._slots)
            self._slots = slots
        self.pages.reserve(rows)

    def restore(self, part: Mapping[str, Array]) -> None:
        """The part is trusted. Input from outside goes into a `Table` first, which checks it."""
        has_rows = self.columns.keys() <= part.keys()
        slots = slots_of(part, len(self) if has_rows else None)
        new_rows = len(slots) if has_rows else 0
        self.reserve(len(self) + new_rows, self.waiting + len(slots) - new_rows)
        if has_rows:
            for name in self.columns:
                self.write(slots["row"].astype(np.int64), name, part[name])
        index.place_all(self._uploaded(slots.view(np.int64).reshape(-1, index.WORDS)), self._slots)
        self._slots_used += len(slots)
        self._rows_used += new_rows

    def _touch(
        self,
        distinct: SortedIds,
        repeats: Tensor,
        action: int,
        padding_id: int | None,
        admission: index.Admission,
    ) -> Search:
        rows, needs, totals = index.touch(
            self._slots, distinct, repeats, padding_id, action, self.step, admission
        )
        return Search(distinct, repeats, rows, needs, Readback(totals))

    def _draw_rows(self, fields: Tensor, ids: Tensor, first: int) -> None:
        rows = torch.arange(first, first + len(ids), device=self.device)
        width = self.widths["weight"]
        draw = self.seed, self.init_std
        drawn = width if self.init_std and not self.half else 0
        index.draw_rows(self.pages.source(rows), fields, ids, self._template, drawn, *draw)
        if self.init_std and self.half:
            # Halves are of another type than the rest of the row, so they take a second launch.
            blank = self._template.new_zeros(width)
            index.draw_rows(self.weight_source(rows), fields, ids, blank, width, *draw)

    def _drop_coldest(self, admitted: bool, size: int, number: int, ranks: Ranks) -> None:
        if ranks is SINGLE_PROCESS:
            self._drop_places(coldest_places(self._slots, admitted, self.step, number))
            return
        # Ranks compare their IDs on their hosts.
        slots = np.concatenate(list(self.slots(admitted=admitted)))
        fields, ids = coldest(slots, admitted, self.step, size, number, ranks)
        self.remove(fields, ids)

    def _drop_places(self, places: Tensor) -> None:
        if len(places):
            dropped = torch.zeros(len(self._slots), dtype=torch.bool, device=self.device)
            self._drop(dropped.index_fill_(0, places, True))

    def _drop(self, dropped: Tensor) -> None:
        """Forget the IDs of the flagged slots."""
        used = member(self._slots, index.TAG) != 0
        kept = self._slots[~dropped & used]
        if len(kept) == self._slots_used:
            return
        gone = self._slots[dropped & used]
        slots = _empty_index(len(kept), self.device)
        size = self._fill_holes(member(kept, index.ROW))
        index.place_all(kept, slots)
        retire(self._slots)
        self.removals += size != len(self)
        self._slots = slots
        self._slots_used = len(kept)
        self._rows_used = size
        self.pages.trim(size)
        if self.on_removal:
            self.on_removal(Removed.from_slots(_downloaded(gone)), self)

    def _fill_holes(self, rows: Tensor) -> int:
        """Move the last of these rows into the gaps, renumber them in place, and count them."""
        size = int((rows >= 0).sum())
        stays = (rows >= 0) & (rows < size)
        is_free = torch.ones(size + 1, dtype=torch.bool, device=self.device)
        is_free.index_fill_(0, torch.where(stays, rows, size).long(), False)
        holes = is_free[:size].nonzero().flatten()
        moving = (rows >= size).nonzero().flatten()
        whole = slice(0, cells_in(self.columns))
        for old, new in zip(self._pieces(rows[moving].long()), self._pieces(holes), strict=True):
            self.pages.write(new, 0, self.pages.read(old, whole))
        rows[moving] = holes.int()
        return size

    def _piece_length(self) -> int:
        return max(_BYTES_PER_PIECE // max(self.pages.row_bytes, SLOT.itemsize), 1)

    def _pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self._piece_length())  # type: ignore[no-untyped-call, no-any-return]

    def _uploaded(self, array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)


def _downloaded(slots: Tensor) -> Array:
    return slots.numpy(force=True).reshape(-1).view(SLOT)


def _empty_index(ids: int, device: torch.device) -> Tensor:
    capacity = min(max(int(ids / _LOAD_AFTER_GROWTH), _MIN_SLOTS), _MAX_SLOTS)
    return torch.zeros(capacity, index.WORDS, dtype=torch.int64, device=device)


def _new_row(spans: Mapping[str, slice], initial: Mapping[str, float], pages: Pages) -> Tensor:
    """A row with each column at its initial value."""
    numbers = []
    for name, span in spans.items():
        numbers += [initial.get(name, 0.0)] * (span.stop - span.start)
    return torch.tensor(numbers, dtype=pages.dtype, device=pages.device)
