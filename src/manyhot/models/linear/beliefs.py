"""The table of what a linear model believes of each ID's weight, from which pieces borrow."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.data.background import in_parallel
from manyhot.data.buffers import recycled
from manyhot.kernels.cpu.routing import find_owners
from manyhot.models.linear import lending
from manyhot.models.linear.layout import ABSENT
from manyhot.models.settings import Settings
from manyhot.table.base import check_size
from manyhot.table.cpu.table import Table

# The column in which a training of several passes keeps what was known before it.
EARLIER = "earlier"
# So many pieces can be at the table at once. More shards would each cost their calls from Python.
_SHARDS = 8
_MOST_SAVING_THREADS = 4


class Shard(Table):
    """The IDs of one range of the hash. One thread at a time may use it."""

    def lend(self, asked: Array, absent: Array, rows: Array, lent: Array, *, admit: bool) -> None:
        """Write the `asked` keys' rows, and copies of those. To `admit` is to count them too."""
        if admit:
            check_size(len(self) + len(asked))
            self._make_room(len(asked))
        index = self._slots, self._sizes
        lending.lend(index, self.rows, asked, self.step, admit, absent, rows, lent)

    @property
    def index(self) -> Array:
        return self._slots

    @property
    def used_rows(self) -> Array:
        return self.rows[: self.next_row]


class BeliefTable:
    """This rank's evidence and precision by ID. `more` columns are lent along with them."""

    def __init__(self, outputs: int, settings: Settings, more: Mapping[str, int]) -> None:
        self.columns = {"evidence": outputs, "precision": outputs, **more}
        self.width = sum(self.columns.values())
        self.absent = np.zeros(self.width, np.float32)
        self.absent[outputs : 2 * outputs] = ABSENT
        entry, max_rows = settings.entry_rule(), settings.max_rows
        self.shards = [Shard(self.columns, entry=entry, max_rows=max_rows, seed=settings.seed)]

    def __len__(self) -> int:
        return sum(map(len, self.shards))

    @property
    def waiting(self) -> int:
        return sum(shard.waiting for shard in self.shards)

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    @property
    def spans(self) -> Mapping[str, slice]:
        """Where each column lies in a row."""
        return self.shards[0].columns

    def divide(self) -> None:
        """Deal the IDs into several shards, which are slower to search for a single row."""
        whole = self.shards[0]
        # Admitting and evicting go by the whole table.
        if len(self.shards) > 1 or whole.entry is not None or whole.max_rows is not None:
            return
        self.shards = [Shard(whole.widths, seed=whole.seed) for _ in range(_SHARDS)]
        self.reserve(len(whole), whole.waiting)
        for part in whole.parts():
            self.restore(part)

    def size(self, field: int | None, *, admitted: bool) -> int:
        return sum(shard.size(field, admitted=admitted) for shard in self.shards)

    def find(self, fields: Array, ids: Array) -> Array:
        """Negative for each ID that has no row."""
        return self.split(self.read(fields, ids))[1][:, 0]

    def read(self, fields: Array, ids: Array) -> Array:
        """A copy of these IDs' beliefs. It changes nothing, so threads may share the table."""
        beliefs = recycled((len(ids), self.width), np.float32)
        indexes = tuple([shard.index for shard in self.shards])
        matrices = tuple([shard.rows for shard in self.shards])
        keys = fields, ids, self._shards_of(fields, ids)
        lending.read(indexes, matrices, keys, self.absent, np.empty(len(ids), np.int64), beliefs)
        return beliefs

    def split(self, beliefs: Array) -> tuple[Array, Array]:
        """Their evidence and their precision."""
        return beliefs[:, self.spans["evidence"]], beliefs[:, self.spans["precision"]]

    def parts(self, finish: Callable[[Part], Part], threads: int) -> Iterator[Part]:
        """All that it holds. `finish` is given each part that has rows, on any thread."""

        def of_shard(shard: Shard) -> Iterator[Part]:
            return (finish(part) if "evidence" in part else part for part in shard.parts())

        if threads == 1 or len(self.shards) == 1:
            return itertools.chain.from_iterable(map(of_shard, self.shards))
        return in_parallel(self.shards, of_shard, min(threads, _MOST_SAVING_THREADS))

    def reserve(self, rows: int, waiting: int = 0) -> None:
        for shard in self.shards:
            shard.reserve(rows // len(self.shards), waiting // len(self.shards))

    def restore(self, part: Mapping[str, Array]) -> None:
        """Add a saved part."""
        numbers = self._shards_of(part["field"], part["id"])
        for number, shard in enumerate(self.shards):
            if len(own := np.flatnonzero(numbers == number)) == len(numbers):
                shard.restore(part)
            elif len(own):
                shard.restore({name: array[own] for name, array in part.items()})

    def keep_earlier(self) -> None:
        """Note what is known now, so that `discount` leaves it whole."""
        for shard in self.shards:
            shard.change_columns(self.columns | {EARLIER: self.width}, {})
            shard.used_rows[:, shard.columns[EARLIER]] = shard.used_rows[:, : self.width]

    def drop_earlier(self) -> None:
        for shard in self.shards if EARLIER in self.spans else ():
            shard.change_columns(self.columns, {})

    def discount(self, share: float) -> None:
        """Keep only this share of what the present training has added."""
        for shard in self.shards:
            beliefs = shard.used_rows[:, : self.width]
            earlier = shard.used_rows[:, self.spans[EARLIER]] if EARLIER in self.spans else 0
            beliefs -= earlier
            beliefs *= np.float32(share)
            beliefs += earlier

    def _shards_of(self, fields: Array, ids: Array) -> Array:
        numbers = np.zeros(len(ids), np.int32)
        if len(self.shards) > 1:
            find_owners(fields, ids, len(self.shards), numbers)
        return numbers
