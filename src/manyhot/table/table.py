"""A growing, collision-free table from (field, 64-bit ID) to a row of numbers."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.kernels.cpu import index
from manyhot.kernels.cpu.index import HOLES, NO_ROW, ROWS_USED, SLOT, SLOTS_USED
from manyhot.table.entry import CountFilterEntry, Entry, ProbabilityEntry
from manyhot.table.eviction import coldest
from manyhot.table.storage import RowStorage, zeros

MAX_IDS = 2**31 - 1
# Between these loads, a slot of 24 bytes costs 30 to 45 bytes per ID.
_MAX_LOAD = 0.8
_LOAD_AFTER_GROWTH = 0.535
_MIN_SLOTS = 64
_SLOTS_PER_PIECE = 1 << 19


class Table:
    """Each row holds the named `columns` side by side, such as weights and optimizer state.

    Methods take `fields` (int32, not negative) and `ids` (int64) as contiguous vectors of one
    length, and give row numbers into `rows`, with NO_ROW for an ID that has none. A new row is
    zeros, and follows all earlier rows. Row numbers hold until `removals` changes.
    """

    def __init__(
        self,
        columns: Mapping[str, int],
        *,
        dtype: DTypeLike = np.float32,
        entry: Entry | None = None,
        max_rows: int | None = None,
        seed: int = 0,
    ) -> None:
        self.entry = entry
        self.max_rows = max_rows
        self.seed = seed
        self.step = 0
        self.lookups = 0
        self.removals = 0
        self.columns = _lay_out(columns)
        self._storage = RowStorage(sum(columns.values()), dtype)
        self._slots = zeros(_MIN_SLOTS, SLOT)
        self._sizes = np.zeros(3, np.int64)

    def __len__(self) -> int:
        return int(self._sizes[ROWS_USED] - self._sizes[HOLES])

    @property
    def waiting(self) -> int:
        """How many IDs have a counter but no row."""
        return int(self._sizes[SLOTS_USED]) - len(self)

    @property
    def nbytes(self) -> int:
        """Memory in use. Room for future rows takes none until it is written."""
        return self._slots.nbytes + int(self._sizes[ROWS_USED]) * self._storage.row_bytes

    @property
    def rows(self) -> Array:
        """The matrix that row numbers index. Valid until the table next changes size."""
        return self._storage.array

    def find(self, fields: Array, ids: Array) -> Array:
        """Look IDs up and change nothing."""
        rows = np.empty(len(ids), np.int64)
        index.find(self._slots, fields, ids, rows)
        return rows

    def admit(self, fields: Array, ids: Array) -> Array:
        """Treat each occurrence as a lookup of its own: count it and apply the entry rule."""
        count = self.entry.count_filter if isinstance(self.entry, CountFilterEntry) else 0
        chance = self.entry.probability if isinstance(self.entry, ProbabilityEntry) else 1.0
        rows = self._admit(fields, ids, 1, min(count, index.MAX_COUNT + 1), chance)
        self.lookups += len(ids)
        return rows

    def insert(self, fields: Array, ids: Array) -> Array:
        """Give every ID a row, whatever the entry rule, without counting it."""
        return self._admit(fields, ids, 0, 0, 1.0)

    def remove(self, fields: Array, ids: Array) -> None:
        """Forget the rows and counters of these IDs."""
        before = len(self)
        index.remove(self._slots, self._sizes, fields, ids)
        self.removals += len(self) != before
        # Tidying reads the whole index, so it waits for enough removals to pay for it.
        if self._sizes[HOLES] * 16 > self._sizes[ROWS_USED]:
            taken = np.zeros(len(self), np.bool_)
            index.fill_holes(self._slots, self._sizes, self.rows, taken)
            self._storage.resize(len(self))
        if _MIN_SLOTS < len(self._slots) > self._sizes[SLOTS_USED] / 0.45:
            self._resize_index(int(self._sizes[SLOTS_USED] / 0.6))

    def end_step(self) -> None:
        """Enforce `max_rows` and move the clock by which IDs age."""
        self.enforce_max_rows()
        self.step += 1

    def enforce_max_rows(self) -> None:
        """Where rows or counters exceed `max_rows`, drop the coldest, down to 90% of it."""
        for admitted, size in ((True, len(self)), (False, self.waiting)):
            if self.max_rows is not None and size > self.max_rows:
                slots = np.concatenate(list(self.slots(admitted=admitted)))
                dropped = coldest(slots, size - max(self.max_rows * 9 // 10, 1))
                self.remove(dropped["tag"] - 1, np.ascontiguousarray(dropped["id"]))

    def slots(self, *, admitted: bool) -> Iterator[Array]:
        """Copies of the slots of admitted or of waiting IDs, in pieces of bounded size."""
        for start in range(0, len(self._slots), _SLOTS_PER_PIECE):
            piece = self._slots[start : start + _SLOTS_PER_PIECE]
            out = np.empty_like(piece)
            yield out[: index.select(piece, admitted, out)]

    def parts(self) -> Iterator[dict[str, Array]]:
        """Everything held, by ID, in parts of bounded size. Those of waiting IDs lack columns."""
        for admitted in (True, False) if self.waiting else (True,):
            for slots in self.slots(admitted=admitted):
                part = {name: np.ascontiguousarray(slots[name]) for name in ("id", "count", "step")}
                part["field"] = slots["tag"] - 1
                if admitted:
                    for name, span in self.columns.items():
                        part[name] = np.empty((len(slots), span.stop - span.start), self.rows.dtype)
                        index.gather(self.rows, slots, span.start, part[name])
                yield part

    def reserve(self, rows: int, waiting: int = 0) -> None:
        """Make room for this many IDs in all.

        Call it before restoring parts: they come in hash order, which would crowd one end of
        an index that is still growing.
        """
        if rows + waiting > MAX_IDS:
            raise MemoryError(f"a table holds at most {MAX_IDS:,} IDs")
        if rows + waiting > len(self._slots) * _MAX_LOAD:
            self._resize_index(int((rows + waiting) / 0.6))
        if rows > len(self.rows):
            self._storage.resize(rows)

    def restore(self, part: Mapping[str, Array]) -> None:
        """Add one of another table's `parts`. A column that the part lacks stays zero."""
        size, first = len(part["id"]), int(self._sizes[ROWS_USED])
        shapes = dict.fromkeys(("id", "field", "count", "step"), (size,))
        present = {name: span for name, span in self.columns.items() if name in part}
        wanted = shapes | {name: (size, span.stop - span.start) for name, span in present.items()}
        for name, shape in wanted.items():
            if part[name].shape != shape:
                raise ValueError(f"{name!r} has shape {part[name].shape}, not {shape}")
        slots = np.empty(size, SLOT)
        slots["id"], slots["tag"] = part["id"], part["field"] + 1
        slots["count"], slots["step"] = part["count"], part["step"]
        slots["row"] = np.arange(first, first + size) if present else NO_ROW
        if size and slots["tag"].min() < 1:
            raise ValueError("a field is negative")

        new_rows = size if present else 0
        self.reserve(first + new_rows, self.waiting + size - new_rows)
        for name, span in present.items():
            self.rows[first : first + size, span] = part[name]
        self._sizes[ROWS_USED] += new_rows
        added = index.place_all(slots, self._slots)
        self._sizes[SLOTS_USED] += added
        if added != size:
            raise ValueError("an ID occurs twice")

    def _admit(
        self, fields: Array, ids: Array, increment: int, min_count: int, probability: float
    ) -> Array:
        rows = np.empty(len(ids), np.int64)
        done = 0
        while True:
            max_slots = min(int(len(self._slots) * _MAX_LOAD), MAX_IDS)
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
                min_count,
                probability,
                np.uint64(self.seed % 2**64),
                self.lookups + done,
            )
            if done == len(ids):
                return rows
            if self._sizes.max() >= MAX_IDS:
                raise MemoryError(f"a table holds at most {MAX_IDS:,} IDs")
            if self._sizes[SLOTS_USED] >= max_slots:
                self._resize_index(int(max_slots / _LOAD_AFTER_GROWTH))
            else:
                self._storage.resize(len(self.rows) * 5 // 4 + 1)

    def _resize_index(self, capacity: int) -> None:
        slots = zeros(max(capacity, _MIN_SLOTS), SLOT)
        index.place_all(self._slots, slots)
        self._slots = slots


def _lay_out(widths: Mapping[str, int]) -> dict[str, slice]:
    stops = np.cumsum(list(widths.values())).tolist()
    return {
        name: slice(stop - widths[name], stop) for name, stop in zip(widths, stops, strict=True)
    }
