"""A stretch of a log, which one thread learns on its own copy of the beliefs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.models.linear.common import Common
from manyhot.models.linear.features import Scratch
from manyhot.models.linear.keys import FoundIds
from manyhot.models.linear.layout import KernelRows
from manyhot.models.linear.priors import next_stretch
from manyhot.models.linear.update import WORK_ROWS
from manyhot.ranks import Ranks

# The age of a row that has been learned before. It is no news, so the intercept forgets nothing.
_REPEATED = np.iinfo(np.int32).max


@dataclass
class Piece:
    """Rows that are learned together. Each of several ranks learns those whose features it has.

    Attributes:
        rows: all of them, without features.
        own: this rank's rows, in the batches that they came in, and `chosen` their places.
        targets: the labels, weights and bases of `KernelRows`, for all the rows.
        known: how many different rows come before it.
        is_new: whether its rows are met for the first time.
        step: the table's, by which its IDs age.
        is_alone: whether no other piece or rank learns meanwhile.
        ends_round: whether all changes are to be in the table before the next piece begins.
        evicts: whether the table is then cut down to its bound.
        outputs: each row's raw ones, from before it was learned.
        extra: whatever a `Companion` keeps with it.
    """

    own: list[Batch]
    known: int
    is_new: bool
    step: int
    is_alone: bool
    ends_round: bool = False
    evicts: bool = False
    rows: Batch = field(init=False)
    chosen: Array = field(init=False)
    targets: tuple[Array, Array, Array] = field(init=False)
    outputs: Array = field(init=False)
    extra: Any = None

    def __post_init__(self) -> None:
        self._length = sum(map(len, self.own))

    def __len__(self) -> int:
        return self._length

    def take_targets(self, rows: Batch, targets: tuple[Array, Array, Array]) -> None:
        """Keep the rows and their targets. From here on, `own` holds no other rank's rows."""
        self.rows, self.targets = rows, targets
        self.chosen = rows.own_rows()[0]
        if rows.is_own is not None:
            self.own = [batch.own_rows()[1] for batch in self.own]

    def examples(self, keys: FoundIds) -> list[KernelRows]:
        """This rank's rows as the kernel takes them, batch by batch."""
        targets = self.targets
        if len(self.chosen) < len(self.rows):
            labels, weights, bases = (array[self.chosen] for array in targets)
            targets = labels, weights, bases
        found = []
        row = feature = 0
        for batch in self.own:
            places = keys.places[feature : feature + len(batch.ids)]
            own_targets = (array[row : row + len(batch)] for array in targets)
            found.append(
                KernelRows(batch.offsets, batch.fields, places, batch.values, *own_targets)
            )
            row += len(batch)
            feature += len(batch.ids)
        return found

    def learn(
        self,
        update: Callable[..., None],
        examples: Sequence[KernelRows],
        beliefs: Array,
        common: Common,
    ) -> None:
        """Change the beliefs and `common`, one row after another."""
        count = len(common.outputs)
        ages = self.known + self.chosen if self.is_new else np.full(len(self.chosen), _REPEATED)
        outputs = np.empty((len(ages), count))
        first = 0
        for rows in examples:
            span = slice(first, first := first + len(rows.labels))
            self._learn_rows(update, rows, ages[span], beliefs, common, outputs[span])
        self.outputs = outputs
        if len(ages) < len(self.rows):
            self.outputs = np.zeros((len(self.rows), count))
            self.outputs[self.chosen] = outputs

    @property
    def is_followed_by_step(self) -> bool:
        """Whether the priors take a step within it, which a piece that is not alone puts off."""
        end, _, has_step = next_stretch(self.known)
        if not has_step:
            end, _, _ = next_stretch(end)
        return self.is_new and end <= self.known + len(self.rows)

    def _learn_rows(
        self,
        update: Callable[..., None],
        rows: KernelRows,
        ages: Array,
        beliefs: Array,
        common: Common,
        outputs: Array,
    ) -> None:
        count, shared = len(common.outputs), common.shared
        widest = int((rows.offsets[1:] - rows.offsets[:-1]).max(initial=0))
        room = np.empty((WORK_ROWS, count)), Scratch.for_rows(count, widest)
        start = 0
        while start < len(ages):
            stop, tunes_priors, takes_step = len(ages), False, False
            if self.is_new:
                end, tunes_priors, takes_step = next_stretch(int(ages[start]))
                stop = int(ages.searchsorted(end))
                takes_step &= self.is_alone and int(ages[stop - 1]) + 1 == end
            update(start, stop, rows, beliefs, shared, ages, tunes_priors, room, outputs)
            if takes_step:
                common.step()
            start = stop


class Companion(Protocol):
    """A model that is built on the linear one, and takes part in the learning of each piece."""

    def most_rows(self, known: int) -> int:
        """The length that the next piece may have."""

    def begin(self, piece: Piece) -> None:
        """Copy what the piece needs of its state. Pieces come here one at a time, in order."""

    def watch(
        self,
        piece: Piece,
        examples: Sequence[KernelRows],
        keys: FoundIds,
        beliefs: Array,
        common: Common,
        learn: Callable[[], None],
    ) -> None:
        """Call `learn`, on any thread. It may change its own columns of the beliefs."""

    def merge(self, piece: Piece, ranks: Ranks) -> None:
        """Take in what the piece has changed, in the same order. It may talk to these `ranks`."""
