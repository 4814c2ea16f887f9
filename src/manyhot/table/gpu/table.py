"""A growing, collision-free table whose index and rows lie on a GPU."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import DTypeLike
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import ADMIT, COUNT, GIVEN, READ, REFRESH, SLOT
from manyhot.kernels.devices import is_capturing
from manyhot.kernels.gpu import embedding, index, removal
from manyhot.kernels.gpu.distinct import Distinct
from manyhot.kernels.gpu.index import Visit
from manyhot.kernels.gpu.keys import Keys, Tally, listed
from manyhot.kernels.gpu.pooling import RowSource
from manyhot.kernels.gpu.slots import ROW, SEEN, TAG, WORDS, place_all
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.backend import NUMPY_TYPES, TORCH_TYPES, weight_type
from manyhot.table.base import (
    MAX_IDS,
    BaseTable,
    Removed,
    cells_in,
    check_size,
    lay_out,
    slots_of,
)
from manyhot.table.cpu.eviction import coldest
from manyhot.table.gpu.eviction import (
    coldest_places,
    idle_or_rare,
    in_field,
    member,
    misplaced,
    of_kind,
)
from manyhot.table.gpu.header import TableHeader
from manyhot.table.gpu.storage import Pages
from manyhot.table.gpu.streams import retire

# A block of threads searches until its longest run ends, so runs must be shorter than on the CPU.
_MAX_LOAD = 0.6
_LOAD_AFTER_GROWTH = 0.35
_MIN_LOAD = 0.15
_MIN_SLOTS = 256
# A home is found by a product of two 32-bit numbers.
_MAX_SLOTS = 2**32 - 1
_BYTES_PER_PIECE = 64 << 20
# The sizes are sent for once the room that is sure would not last this many lookups.
_LOOKUPS_AHEAD = 3
# Room is made in case all IDs of a lookup are new, unless it would take this share of the GPU.
_MOST_SPARE_MEMORY = 1 / 16


def _word(place: tl.constexpr) -> Any:
    """An attribute of a table that lies in its header."""
    word = place.value
    return property(
        lambda table: table.header.get(word), lambda table, value: table.header.set(word, value)
    )


class GpuTable(BaseTable):
    """A table on a GPU. It admits the IDs that a `Table` would, and gives them the same rows.

    Its rows have no holes: a removal moves the last rows into them. Which slot and which row
    number an ID gets depends on timing, and nothing else depends on those.
    """

    step = _word(index.CLOCK)
    lookups = _word(index.LOOKUPS)
    seed = _word(index.SEED)
    _slots_used = _word(index.SLOTS_USED)
    _rows_used = _word(index.ROWS_USED)

    def __init__(self, device: torch.device) -> None:
        """A blank table, until `fill_from` gives it another's settings and contents."""
        self.header = TableHeader(device)
        self.device = self.header.device
        super().__init__({"weight": 1}, entry=None, max_rows=None, seed=0, init_std=0.0)
        self.pages = Pages(1, torch.float32, device)
        self.new_row = self._new_row(1, self.columns, self.initial, self.pages)
        self._slots = torch.empty(0, WORDS, dtype=torch.int64, device=device)
        self._resize_index(0)
        self._reserved_rows = 0
        self._most_spare_bytes = math.inf
        if self._slots.is_cuda:
            memory = torch.cuda.get_device_properties(self.device).total_memory
            self._most_spare_bytes = memory * _MOST_SPARE_MEMORY

    def __len__(self) -> int:
        return int(self._rows_used)

    @property
    def dtype(self) -> np.dtype:
        return NUMPY_TYPES[self.pages.dtype]

    @property
    def waiting(self) -> int:
        self.header.settle()
        slots, rows, _ = self.header.known_sizes()
        return slots - rows

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes + self.pages.nbytes

    @property
    def next_row(self) -> int:
        return len(self)

    @property
    def rough_size(self) -> int:
        _, rows, _ = self.header.known_sizes()
        return rows

    def rows_of(self, fields: Tensor, ids: Tensor) -> Tensor:
        """Look IDs up and change nothing."""
        self._enter()
        return index.find(self.header.words, listed(fields, ids), None)

    def places_of(self, keys: Keys, tally: Tally | None) -> Tensor:
        """As `rows_of`, but where the rows lie."""
        self._enter(tally)
        return index.find(self.header.words, keys, self.pages.paging, tally)

    def counts(self, fields: Tensor, ids: Tensor) -> Tensor:
        self._enter()
        return index.find(self.header.words, listed(fields, ids), None, gives=index.COUNTS)

    def weights(self, rows: Tensor) -> Tensor:
        """A copy of these rows' weights, with zeros for a negative row."""
        source = self.weight_source(self.pages.locate(rows))
        out = source.memory.new_empty(len(rows), self.widths["weight"])
        embedding.pool_bags(source, None, None, 1, "sum", out)
        return out

    def weight_source(self, places: Tensor) -> RowSource:
        """The rows at these places, in the type of their weights."""
        return self.pages.source(places, self.new_row.weights)

    def set_weights(self, rows: Tensor, weights: Tensor) -> None:
        """Set the weights of these distinct rows."""
        source = self.weight_source(self.pages.locate(rows))
        embedding.scatter(weights.to(weight_type(self)).contiguous(), source, 0)

    def members(self, field: int) -> tuple[Tensor, Tensor]:
        """The field's IDs that have a row, in rising order, and their rows."""
        slots = self._slots[in_field(self._slots, field) & of_kind(self._slots, admitted=True)]
        ids, order = slots[:, 0].sort()
        return ids, member(slots, ROW)[order].long()

    def look_up(
        self, distinct: Distinct, repeats: Tensor, action: int, tally: Tally | None
    ) -> tuple[Tensor, Tensor]:
        """As `Table.look_up`, with the results of `index.look_up`."""
        if action == COUNT:
            min_count, chance = self._entry_terms()
            visit = Visit(marks=True, admits=True, counts=True, advances=True)
            visit = visit._replace(min_count=min_count, probability=chance)
        elif action == ADMIT:
            visit = Visit(admits=self._admits_all())
        else:
            admits = action == REFRESH and self._admits_all()
            visit = Visit(marks=action != READ, admits=admits, advances=admits)
        return self._visit(distinct, repeats, visit, tally)

    def insert(self, distinct: Distinct) -> Tensor:
        """Give every ID a row, whatever the entry rule, without counting it."""
        rows, _ = self._visit(distinct, distinct.counts, Visit(marks=True, admits=True), None)
        return rows

    def refresh(self, distinct: Distinct) -> None:
        """Mark these IDs as seen at this step."""
        self._visit(distinct, distinct.counts, Visit(marks=True), None)

    def mark_given(self, fields: Tensor, ids: Tensor) -> None:
        """Note that the rows of these distinct admitted IDs came from outside."""
        # As an int32, that bit is the sign.
        member(self._slots, SEEN)[self._slots_of(fields, ids)] |= -GIVEN

    def end_step(self, ranks: Ranks = SINGLE_PROCESS) -> None:
        if not self._enter():
            self.enforce_max_rows(ranks)
        self.header.advance_clock()

    def enforce_max_rows(self, ranks: Ranks = SINGLE_PROCESS) -> None:
        """As on the CPU, waiting for the sizes only if recent lookups may have passed the limit."""
        if self.max_rows is None:
            return
        self.header.receive()
        slots, rows, unreported = self.header.known_sizes()
        if ranks.size > 1 or max(rows, slots - rows) + unreported > self.max_rows:
            super().enforce_max_rows(ranks)

    def remove(self, fields: Array, ids: Array) -> None:
        self.remove_tensors(self._uploaded(fields), self._uploaded(ids))

    def remove_tensors(self, fields: Tensor, ids: Tensor) -> None:
        places = self._slots_of(fields, ids)
        self._drop(places[places >= 0].unique())  # type: ignore[no-untyped-call]
        self._shrink()

    def evict(
        self, idle_steps: int | None, min_count: int | None, field: int | None = None
    ) -> None:
        first_step = 0 if idle_steps is None else self.step - idle_steps
        is_cold = idle_or_rare(self._slots, first_step, min_count or 0)
        self._drop((is_cold & in_field(self._slots, field)).nonzero().flatten())
        self._shrink()

    def place_frequent_rows(self) -> None:
        """Swap rows so that those on the device are the most frequent IDs'."""
        if not 0 < self.pages.device_rows < len(self):
            return
        rising, falling = misplaced(self._slots, int(self.pages.device_rows))
        rows = member(self._slots, ROW)
        self.removals += len(rising) > 0
        for first, second in zip(self._pieces(rising), self._pieces(falling), strict=True):
            places = torch.cat([first, second])
            old = rows[places].long()
            new = old.roll(len(first))
            self._copy_rows(old, new)
            rows[places] = new.int()

    def change_columns(
        self,
        columns: Mapping[str, int],
        initial: Mapping[str, float],
        dtype: DTypeLike | None = None,
    ) -> None:
        """Copy the rows to new pages. The old stay until then, so no lack of memory loses any."""
        if is_capturing(self.device):
            raise RuntimeError("take a step before capturing one, so that its state exists")
        spans = lay_out(columns, self.half)
        initial = self._initial_for(columns, initial)
        row_type = self.pages.dtype if dtype is None else TORCH_TYPES[np.dtype(dtype)]
        pages = Pages(cells_in(spans), row_type, self.device, self.device_rows)
        pages.reserve(max(len(self), self._reserved_rows))
        new_row = self._new_row(columns["weight"], spans, initial, pages)
        for rows in self._pieces(torch.arange(len(self), device=self.device)):
            values = new_row.template.repeat(len(rows), 1)
            for name in spans.keys() & self.columns.keys():
                values[:, spans[name]] = self.pages.read(rows, self.columns[name])
            pages.write(rows, 0, values)
        self.pages.retire()
        retire(self.new_row.template)
        self.header = self.header.reopened()
        self.pages = pages
        self.widths = dict(columns)
        self.columns = spans
        self.initial = initial
        self.new_row = new_row
        self._publish_row_room()

    def succeed(self, old: BaseTable) -> None:
        super().succeed(old)
        if isinstance(old, GpuTable):
            self.header.closed = old.header.close()
            old.pages.retire()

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
        self._grow(rows + waiting, rows)

    def keep_room(self, rows: int) -> None:
        super().keep_room(rows)
        self._reserved_rows = rows

    def make_room(self, ids: int) -> None:
        """Make room for this many new IDs, besides any that earlier lookups may have admitted."""
        if self.header.is_captured:
            self.header.settle()
        self.header.receive()
        if self._spare_room() >= ids:
            return
        # Before it grows, a host that is several lookups ahead lets the device catch up.
        self.header.receive(most_underway=1)
        slots, rows, unreported = self.header.known_sizes()
        self._grow(min(slots + unreported + ids, MAX_IDS), min(rows + unreported + ids, MAX_IDS))

    def restore(self, part: Mapping[str, Array]) -> None:
        """Add a part, unchecked. Input from outside goes into a `Table` first, which checks it."""
        has_rows = self.columns.keys() <= part.keys()
        slots = slots_of(part, len(self) if has_rows else None)
        new_rows = len(slots) if has_rows else 0
        self.reserve(len(self) + new_rows, self.waiting + len(slots) - new_rows)
        if has_rows:
            for name in self.columns:
                self.write(slots["row"].astype(np.int64), name, part[name])
        place_all(self._uploaded(slots.view(np.int64).reshape(-1, WORDS)), self._slots)
        self._slots_used += len(slots)
        self._rows_used += new_rows

    def _enter(self, tally: Tally | None = None) -> bool:
        return self.header.enter(self.pages.paging.root, *(tally or ()))

    def _visit(
        self, distinct: Distinct, repeats: Tensor, visit: Visit, tally: Tally | None
    ) -> tuple[Tensor, Tensor]:
        is_captured = self._enter(tally)
        new_ids = distinct.ids.shape[0] if visit.admits else 0
        if new_ids and not is_captured:
            if new_ids * self.pages.row_bytes > self._most_spare_bytes:
                new_ids = int(distinct.counts.count_nonzero())
            self.make_room(new_ids)
        table = self.pages.paging, self.new_row, tally
        try:
            return index.look_up(self.header.words, distinct, repeats, visit, *table)
        finally:
            if not is_captured:
                self.header.note_lookup(new_ids, advances=visit.advances)
                if self.max_rows or self._spare_room() < _LOOKUPS_AHEAD * new_ids:
                    self.header.send_sizes()

    def _spare_room(self) -> int:
        """How many new IDs are sure to fit."""
        slots, rows, unreported = self.header.known_sizes()
        return min(self._most_slots - slots, self.pages.capacity - rows) - unreported

    def _slots_of(self, fields: Tensor, ids: Tensor) -> Tensor:
        return index.find(self.header.words, listed(fields, ids), None, gives=index.SLOTS)

    def _new_row(
        self, width: int, spans: Mapping[str, slice], initial: Mapping[str, float], pages: Pages
    ) -> index.NewRow:
        numbers = []
        for name, span in spans.items():
            numbers += [initial.get(name, 0.0)] * (span.stop - span.start)
        template = torch.tensor(numbers, dtype=pages.dtype, device=pages.device)
        weights = pages.memory.to(weight_type(self) if self.half else pages.dtype)
        return index.NewRow(
            pages.memory, weights, template, self.init_std, width, spans["weight"].stop
        )

    def _grow(self, slots: int, rows: int) -> None:
        if slots > self._most_slots:
            self._resize_index(slots)
        if rows > self.pages.capacity:
            try:
                self.pages.reserve(rows)
            finally:
                self._publish_row_room()

    def _shrink(self) -> None:
        """Free spare memory, unless a graph may count on it."""
        if self.header.is_captured:
            return
        self.pages.trim(max(len(self), self._reserved_rows))
        self._publish_row_room()
        is_sparse = len(self._slots) > max(self._slots_used / _MIN_LOAD, _MIN_SLOTS)
        if is_sparse and not self._reserved_rows:
            self._resize_index(self._slots_used)

    def _publish_row_room(self) -> None:
        self.header.set(index.MOST_ROWS.value, min(self.pages.capacity, MAX_IDS))

    def _resize_index(self, ids: int) -> None:
        capacity = min(max(int(ids / _LOAD_AFTER_GROWTH), _MIN_SLOTS), _MAX_SLOTS)
        # Made in inference mode, it could not be written outside it.
        with torch.inference_mode(False):
            slots = torch.zeros(capacity, WORDS, dtype=torch.int64, device=self.device)
        place_all(self._slots, slots)
        retire(self._slots)
        self._slots = slots
        self._most_slots = min(int(capacity * _MAX_LOAD), MAX_IDS)
        self.header.set(index.ADDRESS.value, slots.data_ptr())
        self.header.set(index.CAPACITY.value, capacity)
        self.header.set(index.MOST_SLOTS.value, self._most_slots)

    def _drop_coldest(self, admitted: bool, size: int, number: int, ranks: Ranks) -> None:
        if ranks is SINGLE_PROCESS:
            self._drop(coldest_places(self._slots, admitted, self.step, size, number))
            return
        # Ranks compare their IDs on their hosts.
        slots = np.concatenate(list(self.slots(admitted=admitted)))
        fields, ids = coldest(slots, admitted, self.step, size, number, ranks)
        self._drop(self._slots_of(self._uploaded(fields), self._uploaded(ids)))

    def _drop(self, places: Tensor) -> None:
        """Forget the IDs of these distinct used slots."""
        if not len(places):
            return
        gone = self._slots[places]
        fields = member(gone, TAG) - 1
        with_rows = (member(gone, ROW) >= 0).nonzero().flatten()
        size = len(self) - len(with_rows)
        removal.remove(self._slots, places)
        self._slots_used -= len(places)
        row_fields = row_counts = np.empty(0, np.int64)
        if len(with_rows):
            self.removals += 1
            self._fill_holes(member(gone, ROW)[with_rows].long(), size)
            self._rows_used = size
            self.place_frequent_rows()
            by_field = fields[with_rows].unique(return_counts=True)  # type: ignore[no-untyped-call]
            row_fields, row_counts = (x.numpy(force=True) for x in by_field)
        if self.on_removal:
            keys = _OnDevice(fields), _OnDevice(gone[:, 0].contiguous())
            self.on_removal(Removed(*keys, row_fields, row_counts), self)

    def _fill_holes(self, freed: Tensor, size: int) -> None:
        """Move the rows from `size` on into the freed rows before it."""
        holes = freed[freed < size]
        if not len(holes):
            return
        rows = member(self._slots, ROW)
        moving = (rows >= size).nonzero().flatten()
        for old, new in zip(self._pieces(rows[moving].long()), self._pieces(holes), strict=True):
            self._copy_rows(old, new)
        rows[moving] = holes.int()

    def _copy_rows(self, old: Tensor, new: Tensor) -> None:
        self.pages.write(new, 0, self.pages.read(old, slice(0, cells_in(self.columns))))

    def _piece_length(self) -> int:
        return max(_BYTES_PER_PIECE // max(self.pages.row_bytes, SLOT.itemsize), 1)

    def _pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self._piece_length())  # type: ignore[no-untyped-call, no-any-return]

    def _uploaded(self, array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)


class _OnDevice:
    """A `SupportsArray` that is fetched only if someone reads it."""

    def __init__(self, numbers: Tensor) -> None:
        self._numbers = numbers
        self.nbytes = numbers.nbytes

    def __len__(self) -> int:
        return len(self._numbers)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self._numbers.numpy(force=True), dtype)


def _downloaded(slots: Tensor) -> Array:
    return slots.numpy(force=True).reshape(-1).view(SLOT)
