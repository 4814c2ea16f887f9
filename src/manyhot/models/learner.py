"""What training and scoring ask of a kind of model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.models.losses.baseline import Baseline
from manyhot.models.saved import SavedModel
from manyhot.models.settings import Settings
from manyhot.models.stand_ins import StandIns
from manyhot.models.storage import Groups
from manyhot.ranks import SINGLE_PROCESS, Ranks

# A new model takes the size of a row, and the unit of its labels, from this many rows.
SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class Setup:
    """What a learner is made for, and where it runs. A learner can serve any equal setup.

    Attributes:
        passes: how many a new learner is likely to make, or None if there may be many.
    """

    schema: Schema
    settings: Settings
    device: str = "cpu"
    ranks: Ranks = SINGLE_PROCESS
    threads: int = field(default=1, compare=False)
    passes: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Pass:
    """Where in a training some rows stand.

    Attributes:
        number: counts from 0. Rows of a later pass have been learned before.
        rows, rows_left: in the whole pass and from here on, where the log has been counted.
        may_repeat: whether another pass over these rows may follow.
        anew: whether the learner has forgotten the passes before this one.
    """

    number: int = 0
    rows: int | None = None
    rows_left: int | None = None
    may_repeat: bool = False
    anew: bool = False

    @property
    def is_starting(self) -> bool:
        """Whether these are the first rows of a pass whose length is known."""
        return self.rows is not None and self.rows_left == self.rows

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def repeats(self) -> int:
        """How often the learner has met these rows before, as far as it knows."""
        return 0 if self.anew else self.number

    def rows_known(self, rows_met: int) -> int:
        """How many different rows a learner knows here, if it has met so many in all."""
        if self.is_first or not self.anew:
            return rows_met
        return rows_met - (self.rows_left or 0)


@dataclass(frozen=True)
class PackedLearner:
    """A learner's share of a saved model. `models.saved.ModelState` explains `tables`."""

    state: dict[str, Any]
    tables: dict[str, int]
    groups: Groups


class Scorer(Protocol):
    """A model that only predicts. It changes nothing, so threads may share it."""

    @property
    def stand_ins(self) -> StandIns: ...

    def outputs(self, batch: Batch) -> Array:
        """Each row's outputs, with its base. The loss's link makes predictions of them."""


class KnownIds(Protocol):
    """The IDs that a model has met."""

    def find(self, fields: Array, ids: Array) -> Array:
        """Negative for each ID that has no row."""

    def size(self, field: int | None, *, admitted: bool) -> int: ...


class Learner(Protocol):
    """A model that learns. The result depends on the rows and their order, never on batching."""

    sample_rows: ClassVar[int] = SAMPLE_ROWS
    setup: Setup
    baseline: Baseline
    stand_ins: StandIns

    @classmethod
    def new(cls, setup: Setup, sample: Batch) -> "Learner": ...

    @classmethod
    def load(cls, setup: Setup, saved: SavedModel) -> "Learner": ...

    @property
    def output_unit(self) -> Array | float:
        """What a weight of 1 adds to an output."""

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        """Yield the rows again, with their outputs from before. They may lack their features."""

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        """The fewest rows, from `rows` on, after which a pause would not change the result."""

    def tune(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Settle what only validation rows can decide, and return it. All ranks call it."""
        return {}

    def adopt(self, tuned: Mapping[str, Any]) -> None:
        """Take over what `tune` has returned for another learner, among other figures."""
        return

    def outputs(self, batch: Batch) -> Array:
        """The present outputs for validation rows. All ranks call it together."""

    def outputs_for_learned(self, batch: Batch) -> Array:
        """Outputs whose mean is fair for rows that it has learned. All ranks call it together."""
        return self.outputs(batch)

    def measure_stand_ins(self, own: Batch) -> StandIns:
        """The stand-ins that some rows give. All ranks call it together, each with its own."""

    def shift(self, change: Array | float) -> None:
        """Add this to every output."""

    def finish(self) -> None:
        """Bring the tables within their bounds, at the end of a log."""

    def sizes(self) -> dict[str, int]:
        """Counts of IDs and bytes over all ranks, for the summary."""

    def host_table(self) -> KnownIds | None:
        """This rank's table of a weight for each ID, if it has one on the CPU."""

    def scorer(self) -> Scorer:
        """A scorer that may read the learner's tables, and so holds only until more is learned."""

    def packed(self) -> AbstractContextManager[PackedLearner]:
        """All that there is to save. The tables must not change within the context."""
