"""The stack's part in the learning of each piece: notes on its rows, from before it is learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.models.learner import Pass
from manyhot.models.linear.common import Common
from manyhot.models.linear.keys import Keys
from manyhot.models.linear.layout import BIAS, Examples
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.linear.pieces import Piece
from manyhot.models.stack import new_values
from manyhot.models.stack.descent import Lesson
from manyhot.models.stack.notes import NO_NOTE, Tallies
from manyhot.models.stack.rounds import Schedule
from manyhot.models.stack.slots import Slots
from manyhot.models.stand_ins import StandIns
from manyhot.ranks import SINGLE_PROCESS, Ranks

# Counts from a smaller share of the rows are too rough to be projected further.
_LEAST_FULLNESS = 0.01


@dataclass
class Noted:
    """A piece's own copy of what notes are made from, and then what it has made.

    Attributes:
        fullness: the share of the rows that comes before it, out of those by the end of its pass.
        dispersion: the variance of the noise, over that which the loss's curvature stands for.
        sampled: how many rows its new `stand_ins` are from.
    """

    tallies: Tallies
    stand_ins: StandIns
    fullness: float
    dispersion: float
    lessons: Sequence[Lesson] = ()
    added: Array | float = 0.0
    sampled: int = 0


class Noting:
    """The `Companion` of one run over some rows. It changes `tallies`, and replaces `stand_ins`."""

    def __init__(
        self,
        linear: LinearLearner,
        schedule: Schedule,
        slots: Slots,
        tallies: Tallies,
        stand_ins: StandIns,
        where: Pass,
    ) -> None:
        self.stand_ins = stand_ins
        self._linear = linear
        self._schedule = schedule
        self._slots = slots
        self._tallies = tallies
        self._where = where
        known = where.rows_known(linear.baseline.rows)
        self._known_at_end = known + where.rows_left if where.rows_left else None

    def most_rows(self, known: int) -> int:
        return self._schedule.next_rows(known, self._where)

    def begin(self, piece: Piece) -> None:
        fullness = piece.known / self._known_at_end if self._known_at_end else 1.0
        tallies = replace(self._tallies, total=self._tallies.total.copy())
        dispersion = self._linear.common.dispersion
        piece.extra = Noted(tallies, self.stand_ins, max(fullness, _LEAST_FULLNESS), dispersion)

    def watch(
        self,
        piece: Piece,
        examples: Sequence[Examples],
        keys: Keys,
        beliefs: Array,
        common: Common,
        learn: Callable[[], None],
    ) -> None:
        noted: Noted = piece.extra
        seen = self._linear.beliefs.spans["seen"].start
        notes = noted.tallies.notes(common, keys.fields, beliefs, noted.fullness)
        notes[beliefs[:, seen] == 0, -1] = NO_NOTE
        biases = common.outputs[:, BIAS].copy()
        noted.lessons = [self._lesson(rows, notes, noted.stand_ins, biases) for rows in examples]
        noted.added = noted.tallies.add(examples, beliefs)
        learn()

        # So that the network meets new values in training as it will when it scores.
        rows = new_values.sample_of(examples)
        found = beliefs[rows.ids]
        notes = noted.tallies.notes(common, rows.fields, found, noted.fullness)
        places = np.arange(len(rows.ids), dtype=np.int32)
        alone = replace(self._linear.setup, ranks=SINGLE_PROCESS)
        noted.stand_ins = new_values.stand_ins_for(rows, places, notes, found[:, seen], alone)
        noted.sampled = len(rows)

    def merge(self, piece: Piece, ranks: Ranks) -> None:
        noted: Noted = piece.extra
        vectors = noted.stand_ins.vectors
        own = np.concatenate(
            [[noted.sampled], np.ravel(noted.added), noted.sampled * vectors.ravel()]
        )
        (sampled,), added, sums = np.split(ranks.all_reduce(own), [1, len(own) - vectors.size])
        self._tallies.total[:] += added
        means = (sums / max(sampled, 1)).reshape(vectors.shape).astype(np.float32)
        self.stand_ins = self.stand_ins.followed_by(StandIns(means), int(sampled))

    def _lesson(self, rows: Examples, notes: Array, stand_ins: StandIns, biases: Array) -> Lesson:
        features = rows.fields, rows.places, rows.values
        linear, inputs = self._slots.fill(rows.offsets, features, notes, stand_ins.vectors, biases)
        return Lesson(inputs, linear, rows.bases, rows.labels, rows.weights)
