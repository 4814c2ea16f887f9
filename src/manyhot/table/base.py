"""What a table has on any device: settings, columns, a clock, and its contents as host arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import MAX_SEEN, NO_ROW, SLOT, sum_hashes
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.entry import CountFilterEntry, Entry, ProbabilityEntry
from manyhot.table.folder import StorageFolder
from manyhot.table.halves import Half, cells_for

MAX_IDS = 2**31 - 1
# What a table knows of an ID besides its row. A *part* has these arrays, and one for each column.
KEYS = ("id", "field", "count", "step")
# Eviction reads the whole index, so it makes room for a while.
_PERCENT_KEPT = 90

# An array or a tensor.
Numbers = TypeVar("Numbers", bound=Any)


class SupportsArray(Protocol):
    """An array, or numbers on a device that `np.asarray` fetches."""

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __array__(self) -> Array: ...


class Removed(NamedTuple):
    """IDs that a table has forgotten. Each of `row_fields` lost `row_counts` rows with them."""

    fields: SupportsArray
    ids: SupportsArray
    row_fields: Array
    row_counts: Array | int

    @staticmethod
    def from_slots(slots: Array) -> "Removed":
        fields = slots["tag"] - 1
        return Removed(fields, slots["id"].copy(), fields[slots["row"] >= 0], 1)


class BaseTable(ABC):
    """A growing table whose rows hold named `columns` side by side, such as weights and state.

    Methods take `fields` (int32, not negative) and `ids` (int64) as contiguous vectors of one
    length, and give row numbers, with NO_ROW for an ID that has none. A new row follows all
    earlier rows. It is zeros, but for a first column drawn with deviation `init_std` and the
    columns named in `initial`. Row numbers hold until `removals` changes.

    With a `half`, the column "weight" is kept in that type, and read and written as float32.
    """

    folder: StorageFolder | None = None
    # On a GPU, the rows from this number on lie in the host's memory.
    device_rows: int | None = None

    def __init__(
        self,
        columns: Mapping[str, int],
        entry: Entry | None,
        max_rows: int | None,
        seed: int,
        init_std: float,
        half: Half | None = None,
    ) -> None:
        self.half = half
        self.entry = entry
        self.max_rows = max_rows
        self.seed = seed
        self.init_std = init_std
        self.initial: dict[str, float] = {}
        self.step = 0
        self.lookups = 0
        self.removals = 0
        self.widths = dict(columns)
        self.columns = lay_out(columns, half)
        self.on_removal: Callable[[Removed, BaseTable], None] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype: ...

    @property
    @abstractmethod
    def waiting(self) -> int:
        """How many IDs have a counter but no row."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory in use."""

    @property
    @abstractmethod
    def next_row(self) -> int:
        """The number that the next new row gets."""

    @abstractmethod
    def find(self, fields: Array, ids: Array) -> Array:
        """Look IDs up and change nothing."""

    @abstractmethod
    def remove(self, fields: Array, ids: Array) -> None:
        """Forget the rows and counters of these IDs."""

    @abstractmethod
    def slots(self, *, admitted: bool, since: int = 0, field: int | None = None) -> Iterator[Array]:
        """Copies of the slots of admitted or of waiting IDs, in pieces of bounded size.

        IDs that were last seen before the step `since` are left out, as are other fields'.
        """

    @abstractmethod
    def read(self, slots: Array, column: str) -> Array:
        """A copy of one column of these admitted slots' rows."""

    @abstractmethod
    def write(self, rows: Array, column: str, values: Array) -> None:
        """Set one column of these distinct rows."""

    @abstractmethod
    def change_columns(
        self,
        columns: Mapping[str, int],
        initial: Mapping[str, float],
        dtype: DTypeLike | None = None,
    ) -> None:
        """Lay the rows out anew. A column keeps its values by name, or starts at `initial`."""

    @abstractmethod
    def evict(
        self, idle_steps: int | None, min_count: int | None, field: int | None = None
    ) -> None:
        """Forget IDs unseen in the last `idle_steps` steps, and those counted too seldom."""

    @abstractmethod
    def reserve(self, rows: int, waiting: int = 0) -> None:
        """Make room for this many IDs in all.

        Call it before restoring parts: they come in hash order, which would crowd one end of
        an index that is still growing.
        """

    @abstractmethod
    def restore(self, part: Mapping[str, Array]) -> None:
        """Add one of another table's `parts`."""

    @abstractmethod
    def _drop_coldest(self, admitted: bool, size: int, number: int, ranks: Ranks) -> None:
        """Forget `number` admitted or waiting IDs over all ranks. This rank has `size` of them."""

    @property
    def rough_size(self) -> int:
        """The number of rows a lookup or two ago, which no device has to be waited for."""
        return len(self)

    def succeed(self, old: "BaseTable") -> None:
        """Take the place of another table, whose row numbers then no longer hold."""
        self.removals = old.removals + 1
        self.on_removal = old.on_removal

    def make_room(self, ids: int) -> None:
        """Make room for this many new IDs."""
        self.reserve(self.next_row + ids, self.waiting)

    def keep_room(self, rows: int) -> None:
        """Make room for this many rows, and under a count filter for as many waiting IDs."""
        min_count, _ = self._entry_terms()
        self.reserve(rows, rows if min_count else 0)

    def completed(self, part: Mapping[str, Array]) -> dict[str, Array]:
        """A part with each column that its rows lack at the initial value."""
        lacking = self.widths.keys() - part.keys() if "weight" in part else ()
        shapes = {name: (len(part["id"]), self.widths[name]) for name in lacking}
        fresh = {
            name: np.full(x, self.initial.get(name, 0), self.dtype) for name, x in shapes.items()
        }
        return {**part, **fresh}

    def checksum(self, field: int | None) -> int:
        """A sum of hashes of the admitted IDs, modulo 2**64."""
        pieces = self.slots(admitted=True, field=field)
        return sum(int(sum_hashes(slots, -1)) for slots in pieces) % 2**64

    def size(self, field: int | None, *, admitted: bool) -> int:
        """The number of admitted or of waiting IDs. For a single field, this reads the index."""
        if field is None:
            return len(self) if admitted else self.waiting
        return sum(map(len, self.slots(admitted=admitted, field=field)))

    def end_step(self, ranks: Ranks = SINGLE_PROCESS) -> None:
        """Enforce `max_rows` and move the clock by which IDs age."""
        self.enforce_max_rows(ranks)
        self.step += 1

    def enforce_max_rows(self, ranks: Ranks = SINGLE_PROCESS) -> None:
        """Where rows or counters exceed `max_rows`, drop the coldest, down to 90% of it."""
        if self.max_rows is None:
            return
        kept = max(self.max_rows * _PERCENT_KEPT // 100, 1)
        for admitted, size in ((True, len(self)), (False, self.waiting)):
            total = ranks.total(size)
            if total > self.max_rows:
                self._drop_coldest(admitted, size, total - kept, ranks)

    def parts(self, columns: Collection[str] | None = None) -> Iterator[dict[str, Array]]:
        """Everything held, by ID, in parts of bounded size. Those of waiting IDs lack columns."""
        for slots in self.slots(admitted=True):
            rows = {name: self.read(slots, name) for name in columns or self.columns}
            yield keys_of(slots) | rows
        if self.waiting:
            yield from map(keys_of, self.slots(admitted=False))

    def fill_from(self, other: "BaseTable", *, own_type: bool = False) -> Self:
        """Make this empty table a copy of `other`, but for its row numbers and any `own_type`."""
        self.entry = other.entry
        self.max_rows = other.max_rows
        self.device_rows = other.device_rows
        self.seed = other.seed
        self.init_std = other.init_std
        self.step = other.step
        self.lookups = other.lookups
        self.removals = other.removals + 1
        typed = self if own_type else other
        self.half = typed.half
        self.change_columns(other.widths, other.initial, typed.dtype)
        self.reserve(len(other), other.waiting)
        for part in other.parts():
            self.restore(part)
        return self

    def _packed(self, column: str, values: Array) -> Array:
        """A column's values as its cells."""
        return self.half.pack(values) if self.half and column == "weight" else values

    def _unpacked(self, column: str, cells: Array) -> Array:
        if self.half and column == "weight":
            return self.half.unpack(cells, self.widths[column])
        return cells

    def _entry_terms(self) -> tuple[int, float]:
        """The count at which an ID may enter, and its chance at each occurrence."""
        count = self.entry.count_filter if isinstance(self.entry, CountFilterEntry) else 0
        chance = self.entry.probability if isinstance(self.entry, ProbabilityEntry) else 1.0
        # An ID's first occurrence meets a count of 1 even if it goes uncounted.
        return (0 if count == 1 else min(count, MAX_SEEN + 1)), chance

    def _admits_all(self) -> bool:
        """Whether every ID enters at once, even one whose occurrence goes uncounted."""
        return self._entry_terms() == (0, 1)

    def _initial_for(self, columns: Collection[str], new: Mapping[str, float]) -> dict[str, float]:
        """Of these columns, those that do not start at zero."""
        return {name: x for name, x in {**self.initial, **new}.items() if name in columns and x}


def lay_out(widths: Mapping[str, int], half: Half | None) -> dict[str, slice]:
    """Where each column lies among a row's cells."""
    spans = {}
    start = 0
    for name, width in widths.items():
        cells = cells_for(width) if half and name == "weight" else width
        spans[name] = slice(start, start + cells)
        start += cells
    return spans


def cells_in(spans: Mapping[str, slice]) -> int:
    return int(max(span.stop for span in spans.values()))


def check_size(ids: int) -> None:
    if ids > MAX_IDS:
        raise MemoryError(f"a table holds at most {MAX_IDS:,} IDs")


def is_rare(counts: Numbers, min_count: int) -> Numbers:
    """Flags for the slots' counts that are known to lie below `min_count`.

    Nothing is known of a row that was never counted, or of how often a given row's ID occurred.
    """
    flags: Numbers = (counts > 0) & (counts < min(min_count, MAX_SEEN + 1))
    return flags


def keys_of(slots: Array) -> dict[str, Array]:
    """The `KEYS` of these slots."""
    return {
        "id": np.ascontiguousarray(slots["id"]),
        "field": slots["tag"] - 1,
        "count": np.ascontiguousarray(slots["count"]),
        "step": np.ascontiguousarray(slots["step"]),
    }


def slots_of(part: Mapping[str, Array], first_row: int | None) -> Array:
    """Slots with a part's keys, and rows numbered from `first_row` on, or none."""
    slots = np.empty(len(part["id"]), SLOT)
    slots["id"] = part["id"]
    slots["tag"] = part["field"] + 1
    slots["count"] = part["count"]
    slots["step"] = part["step"]
    slots["row"] = NO_ROW if first_row is None else np.arange(first_row, first_row + len(slots))
    return slots
