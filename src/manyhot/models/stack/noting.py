"""The stack's part in the learning of each piece: notes on its rows, from before it is learned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.cpu.serving import NEW, TYPICAL
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.common import Common
from manyhot.models.linear.keys import FoundIds
from manyhot.models.linear.layout import BIAS, KernelRows
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.linear.pieces import Piece
from manyhot.models.stack.descent import NetworkRows
from manyhot.models.stack.notes import NO_NOTE, Tallies
from manyhot.models.stack.rounds import RoundSizes
from manyhot.models.stack.slots import Slots
from manyhot.models.stand_ins import Sighting, StandIns, measure
from manyhot.ranks import SINGLE_PROCESS, Ranks

# Counts from a smaller share of the rows are too rough to be projected further.
_LEAST_SHARE_SEEN = 0.01
# Where this share of the rows brings a new value, the network learns what an empty note means.
_OFTEN_NEW = 0.01
# An ID whose rows weigh less than this has had one row.
_ONE_ROW = 1.5
# Up to so many of a round's rows move the stand-ins for the next, and at most one in so many.
_SAMPLED_ROWS = 256
_LEAST_STRIDE = 8


@dataclass
class PieceNotes:
    """A piece's own copy of what notes are made from, and then what it has made.

    Attributes:
        share_seen: the share of the rows that comes before it, out of those by the end of its pass.
        dispersion: the variance of the noise, over that which the loss's curvature stands for.
        sampled: how many rows its new `stand_ins` are from.
    """

    tallies: Tallies
    stand_ins: StandIns
    share_seen: float
    dispersion: float
    blocks: Sequence[NetworkRows] = ()
    added: Array | float = 0.0
    sampled: int = 0


@dataclass
class Noting:
    """The `Companion` of one run over some rows. It changes `tallies`, and replaces `stand_ins`."""

    linear: LinearLearner
    round_sizes: RoundSizes
    slots: Slots
    tallies: Tallies
    stand_ins: StandIns
    where: Pass

    def __post_init__(self) -> None:
        known, left = self.where.rows_known(self.linear.baseline.rows), self.where.rows_left
        self._known_at_end = known + left if left else None

    def most_rows(self, known: int) -> int:
        return self.round_sizes.next_rows(known, self.where)

    def begin(self, piece: Piece) -> None:
        share_seen = piece.known / self._known_at_end if self._known_at_end else 1.0
        tallies = replace(self.tallies, total=self.tallies.total.copy())
        dispersion = self.linear.common.dispersion
        piece.extra = PieceNotes(
            tallies, self.stand_ins, max(share_seen, _LEAST_SHARE_SEEN), dispersion
        )

    def watch(
        self,
        piece: Piece,
        examples: Sequence[KernelRows],
        keys: FoundIds,
        beliefs: Array,
        common: Common,
        learn: Callable[[], None],
    ) -> None:
        noted: PieceNotes = piece.extra
        seen = self.linear.beliefs.spans["seen"].start
        notes = noted.tallies.notes(common, keys.fields, beliefs, noted.share_seen)
        notes[beliefs[:, seen] == 0, -1] = NO_NOTE
        biases = common.outputs[:, BIAS].copy()
        noted.blocks = [
            self._network_rows(rows, notes, noted.stand_ins, biases) for rows in examples
        ]
        noted.added = noted.tallies.add(examples, beliefs)
        learn()

        # So that the network meets new values in training as it will when it scores.
        rows = _sample_of(examples)
        found = beliefs[rows.ids]
        notes = noted.tallies.notes(common, rows.fields, found, noted.share_seen)
        places = np.arange(len(rows.ids), dtype=np.int32)
        alone = replace(self.linear.setup, ranks=SINGLE_PROCESS)
        noted.stand_ins = stand_ins_for(rows, places, notes, found[:, seen], alone)
        noted.sampled = len(rows)

    def merge(self, piece: Piece, ranks: Ranks) -> None:
        noted: PieceNotes = piece.extra
        vectors = noted.stand_ins.vectors
        own = np.concatenate(
            [[noted.sampled], np.ravel(noted.added), noted.sampled * vectors.ravel()]
        )
        (sampled,), added, sums = np.split(ranks.all_reduce(own), [1, len(own) - vectors.size])
        self.tallies.total[:] += added
        means = (sums / max(sampled, 1)).reshape(vectors.shape).astype(np.float32)
        self.stand_ins = self.stand_ins.followed_by(StandIns(means), int(sampled))

    def _network_rows(
        self, rows: KernelRows, notes: Array, stand_ins: StandIns, biases: Array
    ) -> NetworkRows:
        features = rows.fields, rows.places, rows.values
        linear, inputs = self.slots.fill(rows.offsets, features, notes, stand_ins.vectors, biases)
        return NetworkRows(inputs, linear, rows.bases, rows.labels, rows.weights)


def _sample_of(examples: Sequence[KernelRows]) -> Batch:
    """Rows from all over a piece. Their IDs are places among its beliefs."""
    stride = max(sum(len(rows.labels) for rows in examples) // _SAMPLED_ROWS, _LEAST_STRIDE)
    taken, passed = [], 0
    for rows in examples:
        features = rows.fields, rows.places, rows.values
        batch = Batch(rows.offsets, *features, rows.labels, rows.weights.astype(np.float64))
        taken.append(batch.take(np.arange(-passed % stride, len(batch), stride)))
        passed += len(batch)
    return Batch.join(taken)


def stand_ins_for(rows: Batch, places: Array, notes: Array, seen: Array, setup: Setup) -> StandIns:
    """The notes for values that have no rows yet. `seen` is each ID's count.

    A new value has the weight of its column's newest. The rest of its note is empty where values
    are often new. Elsewhere the network has hardly met an empty note and would answer at random,
    so it is given a usual one.
    """
    is_single = (seen > 0) & (seen < _ONE_ROW)
    sighting = Sighting(rows, places, np.column_stack([notes, is_single]), 1 / np.maximum(seen, 1))
    found = measure(sighting, setup.schema, setup.ranks).vectors
    vectors, new_shares = found[..., :-1].copy(), found[:, TYPICAL, :, -1:]
    lists = np.flatnonzero([column.holds_many for column in setup.schema.columns])
    new_shares[lists] = new_shares[lists].sum(1, keepdims=True)
    outputs = notes.shape[1] // 2
    vectors[:, NEW, :, outputs:] *= np.clip(1 - new_shares / _OFTEN_NEW, 0, 1)
    return StandIns(vectors)
