"""A growing, collision-free table from (field, 64-bit ID) to a row of numbers."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel
from manyhot.kernels.cpu import index, reading, search
from manyhot.kernels.cpu.distinct import Bags, Spaces
from manyhot.kernels.cpu.embedding import AHEAD
from manyhot.kernels.cpu.index import HOLES, ROWS_USED, SLOT, SLOTS_USED, UNDECIDED
from manyhot.ranks import Ranks
from manyhot.table.base import (
    KEYS,
    MAX_IDS,
    BaseTable,
    Removed,
    cells_in,
    check_size,
    is_rare,
    lay_out,
    slots_of,
)
from manyhot.table.cpu.eviction import coldest
from manyhot.table.cpu.storage import SlotStorage, storage_for, uninterrupted, zeros
from manyhot.table.entry import Entry
from manyhot.table.folder import StorageFolder
from manyhot.table.halves import Half

# Between these loads, a slot of 24 bytes costs 30 to 40 bytes per ID. An index gets the lower one
# whenever its size changes.
_MAX_LOAD = 0.8
_FITTED_LOAD = 0.6
# Below this load, which removals can bring about, a slot would cost over 48.
_MIN_LOAD = 0.5
_MIN_SLOTS = 64
# Rows grow by remapping, which copies nothing, so small steps are cheap.
_ROW_GROWTH = 1.25
# Listing a table takes at most this much of it at a time.
_SLOTS_PER_PIECE = 1 << 18
_BYTES_PER_PIECE = 64 << 20
_BYTES_IN_CACHE = 256 << 10
# Filling holes reads the whole index, so it waits until they cost either of these.
_MAX_HOLE_SHARE = 1 / 16
_MAX_HOLE_BYTES_PER_ID = 8
# Finding an ID takes about as long as reading this many numbers.
_WORK_PER_ID = 16


class Table(BaseTable):
    """A table in the host's memory, or with its rows in a `folder`. Row numbers index `rows`."""

    def __init__(
        self,
        columns: Mapping[str, int],
        *,
        dtype: DTypeLike = np.float32,
        entry: Entry | None = None,
        max_rows: int | None = None,
        seed: int = 0,
        init_std: float = 0.0,
        half: Half | None = None,
        folder: StorageFolder | None = None,
    ) -> None:
        super().__init__(columns, entry, max_rows, seed, init_std, half)
        self.folder = folder
        self._storage = storage_for(cells_in(self.columns), dtype, 0, folder)
        self._index = SlotStorage(_MIN_SLOTS)
        self._sizes = np.zeros(3, np.int64)

    def __len__(self) -> int:
        return int(self._sizes[ROWS_USED] - self._sizes[HOLES])

    @property
    def dtype(self) -> np.dtype:
        return self._storage.dtype

    @property
    def waiting(self) -> int:
        return int(self._sizes[SLOTS_USED]) - len(self)

    @property
    def nbytes(self) -> int:
        """Memory in use. Room for future rows takes none until it is written."""
        return self._slots.nbytes + self.next_row * self._storage.row_bytes

    @property
    def next_row(self) -> int:
        return int(self._sizes[ROWS_USED])

    @property
    def rows(self) -> Array:
        """The matrix that row numbers index. Valid until the table next changes size."""
        return self._storage.array

    @property
    def weight_matrix(self) -> Array:
        """`rows`, in the type that kernels read the first column as."""
        rows = self._storage.array
        return rows if self.half is None else rows.view(self.half.stored)

    def find(self, fields: Array, ids: Array) -> Array:
        rows = np.empty(len(ids), np.int64)
        index.find(self._slots, fields, ids, rows)
        return rows

    def counts(self, fields: Array, ids: Array) -> Array:
        """How often each ID has occurred, whether it has a row or waits for one."""
        counts = np.empty(len(ids), np.int64)
        search.find_counts(self._slots, fields, ids, counts)
        return counts

    def admit(self, fields: Array, ids: Array) -> Array:
        """Treat each occurrence as a lookup of its own: count it and apply the entry rule."""
        min_count, chance = self._entry_terms()
        rows = self._admit(fields, ids, 1, None, min_count, chance)
        self.lookups += len(ids)
        return rows

    def look_up(
        self,
        fields: Array,
        ids: Array,
        repeats: Array,
        *,
        action: int,
        padding_id: int | None = None,
        threads: int = 1,
    ) -> Array:
        """One lookup of distinct IDs that occur `repeats` (int32) times each.

        `action` is READ, ADMIT, REFRESH or COUNT. The padding ID gives PADDING.
        """
        if action == index.ADMIT:
            rows = self._touch(fields, ids, repeats, index.READ, padding_id, threads)
            new = (rows == index.NO_ROW).nonzero()[0]
            if len(new) and self._admits_all():
                rows[new] = self.insert(fields.take(new), ids.take(new))
            return rows
        if action == index.REFRESH and self._admits_all():
            # IDs that need no count enter even while counting is off.
            action = index.COUNT
            repeats = np.zeros_like(repeats)
        if action != index.COUNT:
            return self._touch(fields, ids, repeats, action, padding_id, threads)
        self._claim_disk(len(ids))
        rows = self._touch(fields, ids, repeats, action, padding_id, threads)
        new = (rows == UNDECIDED).nonzero()[0]
        if len(new):
            if self._admits_all() and not self.waiting:
                self._make_room(len(new))
            min_count, chance = self._entry_terms()
            rows[new] = self._admit(
                fields.take(new), ids.take(new), 0, repeats.take(new), min_count, chance, threads
            )
        self.lookups += 1
        return rows

    def find_each(
        self, ids: Array, bags: Bags, spaces: Spaces, padding_id: int | None, threads: int
    ) -> Array:
        """The row (int32) at each position of a batch, and AHEAD spare zeros. Changes nothing."""
        size = len(ids)
        rows = np.empty(size + AHEAD, np.int32)
        rows[size:] = 0
        workers = parallel.threads_for(size * _WORK_PER_ID, threads)
        scratch = np.empty((workers, *reading.SCRATCH_SHAPE), np.int64)
        padding = index.padding_array(padding_id)
        parallel.run(
            reading.find_each,
            workers,
            workers,
            bags,
            spaces.numbers,
            ids,
            self._slots,
            self._slots.view(np.int64),
            padding,
            scratch,
            rows,
        )
        return rows

    def insert(self, fields: Array, ids: Array) -> Array:
        """Give every ID a row, whatever the entry rule, without counting it."""
        self._claim_disk(len(ids))
        return self._admit(fields, ids, 0, None, 0, 1.0)

    def mark_given(self, fields: Array, ids: Array) -> None:
        """Note that the rows of these admitted IDs came from outside."""
        index.mark_given(self._slots, fields, ids)

    def refresh(self, fields: Array, ids: Array) -> None:
        """Mark these IDs as seen at this step."""
        self._touch(fields, ids, np.zeros(len(ids), np.int32), index.REFRESH, None, threads=1)

    def remove(self, fields: Array, ids: Array) -> None:
        before = len(self)
        gone = zeros(len(ids), SLOT)
        gone = gone[: index.remove(self._slots, self._sizes, fields, ids, gone)]
        self.removals += len(self) != before
        if self.on_removal and len(gone):
            self.on_removal(Removed.from_slots(gone), self)
        del gone
        holes = int(self._sizes[HOLES])
        share = holes / max(self.next_row, 1)
        if share > _MAX_HOLE_SHARE or share * self._storage.row_bytes > _MAX_HOLE_BYTES_PER_ID:
            taken = zeros(len(self) + 1, np.bool_)
            moving = zeros(holes + 1, np.int64)
            index.fill_holes(self._slots, self._sizes, self.rows, taken, moving)
            self.removals += 1
            self._storage.resize(len(self))
        used = int(self._sizes[SLOTS_USED])
        if len(self._slots) > max(_MIN_SLOTS, used / _MIN_LOAD):
            self._resize_index(int(used / _FITTED_LOAD))

    def evict(
        self, idle_steps: int | None, min_count: int | None, field: int | None = None
    ) -> None:
        first_step = 0 if idle_steps is None else self.step - idle_steps
        fields = []
        ids = []
        for admitted in (True, False):
            for slots in self.slots(admitted=admitted, field=field):
                dropped = (slots["step"] < first_step) | is_rare(slots["count"], min_count or 0)
                fields.append(slots["tag"][dropped] - 1)
                ids.append(slots["id"][dropped])
        self.remove(np.concatenate(fields), np.concatenate(ids))

    @uninterrupted()
    def change_columns(
        self,
        columns: Mapping[str, int],
        initial: Mapping[str, float],
        dtype: DTypeLike | None = None,
    ) -> None:
        spans = lay_out(columns, self.half)
        initial = self._initial_for(columns, initial)
        storage = storage_for(cells_in(spans), dtype or self.rows.dtype, self.next_row, self.folder)
        for piece in self._storage.drain(self.next_row):
            for name, span in spans.items():
                if name in self.columns:
                    storage.array[piece, span] = self.rows[piece, self.columns[name]]
                elif name in initial:
                    storage.array[piece, span] = initial[name]
        self._storage = storage
        self.widths = dict(columns)
        self.columns = spans
        self.initial = initial

    def slots(self, *, admitted: bool, since: int = 0, field: int | None = None) -> Iterator[Array]:
        length = max(min(_SLOTS_PER_PIECE, _BYTES_PER_PIECE // self._storage.row_bytes), 1)
        for start in range(0, len(self._slots), length):
            piece = self._slots[start : start + length]
            out = np.empty_like(piece)
            yield out[: index.select(piece, admitted, since, _or_all(field), out)]

    def members(self, field: int) -> tuple[Array, Array]:
        """The numbers of the field's rows, rising, and the IDs of those by row number."""
        ids_by_row = zeros(self.next_row, np.int64)
        is_member = zeros(self.next_row, np.bool_)
        search.list_members(self._slots, field, ids_by_row, is_member)
        return np.arange(self.next_row, dtype=np.int32)[is_member], ids_by_row

    def checksum(self, field: int | None) -> int:
        return int(index.sum_hashes(self._slots, _or_all(field)))

    def read(self, slots: Array, column: str) -> Array:
        span = self.columns[column]
        values = np.empty((len(slots), span.stop - span.start), self.rows.dtype)
        index.gather(self.rows, slots, span.start, values)
        return self._unpacked(column, values)

    def write(self, rows: Array, column: str, values: Array) -> None:
        self.rows[rows, self.columns[column]] = self._packed(column, values)

    def reserve(self, rows: int, waiting: int = 0) -> None:
        check_size(rows + waiting)
        if rows + waiting > len(self._slots) * _MAX_LOAD:
            self._resize_index(int((rows + waiting) / _FITTED_LOAD))
        if rows > len(self.rows):
            self._storage.resize(rows)

    def restore(self, part: Mapping[str, Array]) -> None:
        """Add one of another table's `parts`. A column that it lacks stays zero."""
        size = len(part["id"])
        widths = {name: width for name, width in self.widths.items() if name in part}
        for name in (*KEYS, *widths):
            shape = (size, widths[name]) if name in widths else (size,)
            if part[name].shape != shape:
                raise ValueError(f"{name!r} has shape {part[name].shape}, not {shape}")
        first = self.next_row
        slots = slots_of(part, first if widths else None)
        if size and slots["tag"].min() < 1:
            raise ValueError("a field is negative")

        new_rows = size if widths else 0
        self.reserve(first + new_rows, self.waiting + size - new_rows)
        rows = self.rows[first : first + new_rows]
        # A piece stays in the cache while its columns are written in turn.
        length = _BYTES_IN_CACHE // self._storage.row_bytes + 1
        for start in range(0, new_rows, length):
            piece = slice(start, start + length)
            for name in widths:
                rows[piece, self.columns[name]] = self._packed(name, part[name][piece])
        self._sizes[ROWS_USED] += new_rows
        added = index.place_all(slots, self._slots)
        self._sizes[SLOTS_USED] += added
        if added != size:
            raise ValueError("an ID occurs twice")

    def _drop_coldest(self, admitted: bool, size: int, number: int, ranks: Ranks) -> None:
        fields, ids = coldest(self._slots, admitted, self.step, size, number, ranks)
        self.remove(fields, ids)

    def _touch(
        self,
        fields: Array,
        ids: Array,
        repeats: Array,
        action: int,
        padding_id: int | None,
        threads: int,
    ) -> Array:
        """The rows that `index.touch` finds."""
        rows = np.empty(len(ids), np.int64)
        min_count, _ = self._entry_terms()
        parallel.run(
            index.touch,
            len(ids),
            parallel.threads_for(len(ids) * _WORK_PER_ID, threads),
            self._slots,
            fields,
            ids,
            repeats,
            rows,
            index.padding_array(padding_id),
            action,
            self.step,
            min_count,
        )
        return rows

    def _make_room(self, count: int) -> None:
        """Grow in one go for new IDs that are all sure to get a row."""
        needed = min(int(self._sizes[SLOTS_USED]) + count, MAX_IDS)
        self._make_room_for_rows(count)
        if needed > len(self._slots) * _MAX_LOAD:
            self._resize_index(int(needed / _FITTED_LOAD))

    def _make_room_for_rows(self, count: int) -> None:
        rows = min(self.next_row + count, MAX_IDS)
        if rows > len(self.rows):
            self._storage.resize(max(rows, int(len(self.rows) * _ROW_GROWTH)))

    def _claim_disk(self, count: int) -> None:
        """Meet a full disk before anything is counted, in case all these IDs get a row."""
        if self.folder:
            self._make_room_for_rows(count)

    def _admit(
        self,
        fields: Array,
        ids: Array,
        increment: int,
        repeats: Array | None,
        min_count: int,
        probability: float,
        threads: int = 1,
    ) -> Array:
        rows = np.empty(len(ids), np.int64)
        done = 0
        while True:
            max_slots = min(int(len(self._slots) * _MAX_LOAD), MAX_IDS)
            first = done
            first_new = self.next_row
            try:
                done += index.admit(
                    self._slots,
                    self._sizes,
                    max_slots,
                    min(len(self.rows), MAX_IDS),
                    fields[done:],
                    ids[done:],
                    rows[done:],
                    self.step,
                    increment,
                    None if repeats is None else repeats[done:],
                    min_count,
                    probability,
                    np.uint64(self.seed % 2**64),
                    self.lookups + (done if repeats is None else 0),
                )
                # Before growing, which can fail, so that every admitted ID has a whole row.
                new = slice(first, done)
                self._initialise(fields[new], ids[new], rows[new], first_new, threads)
            except KeyboardInterrupt:
                # Holding Ctrl-C back would slow every small step, so the rows are finished here.
                self._initialise(fields, ids, self.find(fields, ids), first_new, threads)
                raise
            if done == len(ids):
                return rows
            check_size(int(self._sizes.max()) + 1)
            if self._sizes[SLOTS_USED] >= max_slots:
                self._resize_index(int(max_slots / _FITTED_LOAD))
            else:
                self._storage.resize(int(len(self.rows) * _ROW_GROWTH) + 1)

    def _initialise(
        self, fields: Array, ids: Array, rows: Array, first_new: int, threads: int
    ) -> None:
        if self.init_std and self.next_row > first_new:
            width = next(iter(self.widths.values()))
            parallel.run(
                index.draw_rows,
                len(ids),
                parallel.threads_for((self.next_row - first_new) * width, threads),
                self.weight_matrix,
                fields,
                ids,
                rows,
                first_new,
                width,
                np.uint64(self.seed % 2**64),
                self.init_std,
            )
        for name, value in self.initial.items():
            self.rows[first_new : self.next_row, self.columns[name]] = value

    def _resize_index(self, capacity: int) -> None:
        self._index.resize(max(capacity, _MIN_SLOTS))

    @property
    def _slots(self) -> Array:
        return self._index.slots


def _or_all(field: int | None) -> int:
    """A field as kernels take it."""
    return -1 if field is None else field
