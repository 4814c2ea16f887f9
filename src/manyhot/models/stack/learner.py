"""Train a stack: the linear model learns rows, and the network what it had made of them before."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from manyhot.arrays import Array, weighted_sum
from manyhot.checkpoint.part import Part
from manyhot.data.batch import Batch
from manyhot.models.learner import Learner, PackedLearner, Pass, Setup
from manyhot.models.linear.beliefs import BeliefTable
from manyhot.models.linear.keys import find_keys
from manyhot.models.linear.layout import ABSENT, BIAS
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.linear.loans import read_from_holders
from manyhot.models.linear.pieces import Piece
from manyhot.models.losses import loss_of
from manyhot.models.saved import DENSE, WEIGHTS, SavedModel
from manyhot.models.stack.descent import Descent, NetworkRows
from manyhot.models.stack.notes import NO_NOTE, Tallies, note_width, tally_columns
from manyhot.models.stack.noting import Noting, PieceNotes, stand_ins_for
from manyhot.models.stack.pass_mean import PassMean, mean_columns
from manyhot.models.stack.rounds import RoundSizes, rows_for_network, step_rows
from manyhot.models.stack.scorer import StackScorer, slots_of
from manyhot.models.stack.slots import Slots
from manyhot.models.stack.trust import Trust, share_gradients
from manyhot.models.stand_ins import StandIns
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.threads import map_on_workers

# Crosses give a row many fairly common features. Were each to leave its share to the intercept,
# the errors of doing so would add up. So only features of nearly all rows do.
_LEAST_COMMON = 0.9
# The network's effect on the level is followed on one row in so many, over the last of so many
# parts of the rows.
_LEVEL_STRIDE = 8
_LEVEL_MEMORY = 8
# The group of what only training needs of the network.
NETWORK = "network"


class StackLearner(Learner):
    """The linear model learns a round of rows, and then the network does, from notes on them."""

    def __init__(
        self, setup: Setup, linear: LinearLearner, descent: Descent, round_sizes: RoundSizes
    ) -> None:
        self.setup = setup
        self.linear = linear
        linear.common.least_common = _LEAST_COMMON
        self.loss = linear.loss
        self.baseline = linear.baseline
        self.descent = descent
        self.tallies = Tallies.new(linear.loss)
        self._round_sizes = round_sizes
        self.pass_mean = PassMean.new(linear)
        self.trust = Trust()
        # The latest rows' mean prediction before they were learned, without and with the network.
        self.levels = np.zeros((2, linear.loss.output_count))
        self.stand_ins = StandIns.none(note_width(linear.loss.output_count))

    @classmethod
    def new(cls, setup: Setup, sample: Batch) -> "StackLearner":
        linear = LinearLearner.new(setup, sample, **_columns(setup))
        slots = Slots.for_schema(setup.schema, linear.loss.output_count)
        descent = Descent.new(slots, setup.settings.unsigned_seed)
        return cls(setup, linear, descent, RoundSizes.for_sample(sample, slots))

    @classmethod
    def load(cls, setup: Setup, saved: SavedModel) -> "StackLearner":
        linear = LinearLearner.load(setup, saved, **_columns(setup))
        (arrays,) = saved.source.parts(NETWORK)
        dense = saved.dense()
        descent = Descent.from_saved(slots_of(dense), arrays)
        learner = cls(setup, linear, descent, RoundSizes(int(arrays["most_round_rows"])))
        learner.stand_ins = StandIns.from_saved(dense, note_width(linear.loss.output_count))
        learner.levels[:] = arrays.get("levels", 0)
        learner.tallies.total[:] = arrays["tally"]
        learner.pass_mean = PassMean.from_saved(linear, arrays)
        learner.trust = Trust(np.array(arrays["trust_slopes"]), bool(arrays["is_validated"]))
        return learner

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        if self._is_grouped:
            # Where equal rows are grouped, a row's notes are those of its twin with the other
            # label. The network would learn that, and so it stays at zero.
            yield from self.linear.learn(batches, where)
            return
        where, workers = replace(where, anew=True), self.linear.workers()
        rounds = self._round_sizes.rounds(self._teach_linear(batches, where), where)
        taught = (self._teach_network(pieces, where) for pieces in rounds)
        for batch, own in map_on_workers(lambda finish: finish(), taught, workers // 2):
            raw = self.setup.ranks.fill_in(own, batch.own_rows()[0], len(batch))
            yield batch, batch.with_bases(self.loss.shaped(self.linear.common.units.outputs(raw)))

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        if self._is_grouped:
            return self.linear.rows_to_pause(rows, where)
        where = replace(where, anew=True)
        known, total = where.rows_known(self.baseline.rows), 0
        while total < rows:
            total += self._round_sizes.next_rows(known + total, where)
        return self.linear.rows_to_pause(total, where)

    def tune(self, batches: Iterable[Batch]) -> dict[str, float]:
        scorer, gradients = self.scorer(), np.zeros(2)
        units = self.linear.common.units
        one_row = self.baseline.weight / self.baseline.rows
        for batch in batches:
            own = self.baseline.absorbed(batch.own_rows()[1])
            linear, corrections = scorer.parts(own, *self._notes_on(own, self.setup.ranks))
            labels = units.labels(own.labels if own.labels.ndim > 1 else own.labels[:, None])
            bases = np.zeros(len(own)) if own.bases is None else own.bases
            block = NetworkRows(linear, linear, bases, labels, own.weights / one_row)
            gradients += share_gradients(self.loss, block, corrections)
        self.trust = Trust(
            self._in_rows(gradients, self.linear.common.dispersion), is_validated=True
        )
        return {"trust": self.trust.share}

    def adopt(self, tuned: Mapping[str, Any]) -> None:
        self.trust = Trust.of_share(tuned["trust"])

    def outputs(self, batch: Batch) -> Array:
        scorer = self.scorer()
        chosen, own = batch.own_rows()
        raw = scorer.raw(own, *self._notes_on(own, self.setup.ranks))
        return scorer.finished(self.setup.ranks.fill_in(raw, chosen, len(batch)), batch)

    def outputs_for_learned(self, batch: Batch) -> Array:
        """The network would take these rows' own labels in their notes for strong evidence.

        So it adds only what it has lately added to the level of rows before they were learned.
        """
        without, with_network = self.loss.unlink(self.levels)
        added = (with_network - without) * self.output_unit
        outputs: Array = self.linear.outputs(batch) + added
        return outputs

    @property
    def output_unit(self) -> Array:
        return self.linear.output_unit

    def measure_stand_ins(self, own: Batch) -> StandIns:
        keys = find_keys(own)
        beliefs = self.linear.beliefs_about(keys)
        notes = self._notes(keys.fields, beliefs)
        seen = beliefs[:, self.linear.beliefs.spans["seen"].start]
        return stand_ins_for(own, keys.places, notes, seen, self.setup)

    def shift(self, change: Array | float) -> None:
        self.linear.shift(change)
        self.descent.shift_linear(change / self.output_unit)

    def host_table(self) -> BeliefTable:
        return self.linear.beliefs

    def scorer(self) -> StackScorer:
        return StackScorer(self._dense(), self._notes_on)

    def finish(self) -> None:
        self.linear.finish()
        self.trust = replace(self.trust, is_validated=False)

    def sizes(self) -> dict[str, int]:
        sizes = self.linear.sizes()
        sizes["memory_bytes"] += self.descent.state.nbytes
        return sizes | {"network_percent": round(100 * self._share)}

    @contextlib.contextmanager
    def packed(self) -> Iterator[PackedLearner]:
        def notes(part: Part) -> Array:
            beliefs = np.hstack([part[name] for name in self.linear.beliefs.columns])
            return self._notes(part["field"], beliefs)

        network = {
            **self.descent.to_saved(),
            **self.pass_mean.to_saved(),
            "most_round_rows": np.array(self._round_sizes.most_rows),
            "levels": self.levels,
            "tally": self.tallies.total,
            "trust_slopes": self.trust.gradients,
            "is_validated": np.array(self.trust.is_validated),
        }
        with self.linear.packed() as linear:
            groups = {
                **linear.groups,
                DENSE: [self._dense()],
                NETWORK: [network],
                WEIGHTS: self.linear.saved_table(notes),
            }
            tables = {WEIGHTS: note_width(self.loss.output_count)}
            yield PackedLearner(linear.state, tables, groups)

    def _teach_linear(self, batches: Iterable[Batch], where: Pass) -> Iterator[Piece]:
        if where.is_starting:
            self.pass_mean.begin(where)
        slots = self.descent.slots
        noting = Noting(self.linear, self._round_sizes, slots, self.tallies, self.stand_ins, where)
        rows = 0
        for piece in self.linear.learn_pieces(batches, where, noting):
            rows += len(piece.rows)
            yield piece
        self.stand_ins = noting.stand_ins
        if rows == where.rows_left:
            self.pass_mean.end(where)

    def _teach_network(self, pieces: list[Piece], where: Pass) -> Callable[[], tuple[Batch, Array]]:
        """Learn a round. What it returns may run on any thread, and gives the round's rows.

        This rank's come with their outputs from before either part had learned them.
        """
        batch, known = Batch.join_without_features([x.rows for x in pieces]), pieces[0].known
        noted: PieceNotes = pieces[0].extra
        chosen, _ = batch.own_rows()
        rows, size = rows_for_network(known, len(batch)), step_rows(known)
        ends = chosen.searchsorted(np.arange(size, rows + size, size))
        blocks = [block for piece in pieces for block in piece.extra.blocks]
        block, rest = _split(blocks, ends[-1])
        # The later a row is in its pass, the more its notes are like those that will be scored.
        stressed = block._replace(weights=block.weights * noted.share_seen)
        corrections = self.descent.learn(stressed, ends, size, self.loss, self.setup.ranks)
        self._follow_levels(block, len(batch) / (known + len(batch)))
        share, correct = self.trust.share, self.descent.corrector()
        if where.is_first and not self.trust.is_validated:
            gradients = self._in_rows(
                share_gradients(self.loss, block, corrections), noted.dispersion
            )
            self.trust.follow(gradients, len(batch), known + len(batch))

        def finish() -> tuple[Batch, Array]:
            others = (other.linear + share * correct(other.inputs) for other in rest)
            return batch, np.concatenate([block.linear + share * corrections, *others])

        return finish

    def _follow_levels(self, block: NetworkRows, share_of_rows: float) -> None:
        some = block.part(slice(None, None, _LEVEL_STRIDE))
        linear = some.linear + some.bases[:, None]
        corrected = linear + self.trust.share * self.descent.mean_corrections(some.inputs)
        weights = some.weights.astype(np.float64)
        sums = np.array([weighted_sum(weights, self.loss.link(x)) for x in (linear, corrected)])
        totals = self.setup.ranks.all_reduce(np.append(sums, weights.sum()))
        if totals[-1] > 0:
            levels = totals[:-1].reshape(self.levels.shape) / totals[-1]
            self.levels += min(share_of_rows * _LEVEL_MEMORY, 1) * (levels - self.levels)

    @property
    def _is_grouped(self) -> bool:
        """Whether weights count equal rows. A rate is different, since it holds both labels."""
        return self.baseline.weight_unit > 0 and self.setup.schema.trials is None

    @property
    def _share(self) -> float:
        return self.trust.share if self.descent.steps else 0.0

    def _in_rows(self, gradients: Array, dispersion: float) -> Array:
        """The gradients of the likelihood over all ranks, from those of this rank's loss."""
        return self.setup.ranks.all_reduce(gradients) / dispersion

    def _notes(self, fields: Array, beliefs: Array) -> Array:
        return self.tallies.notes(self.linear.common, fields, beliefs, share_seen=1.0)

    def _notes_on(self, batch: Batch, ranks: Ranks = SINGLE_PROCESS) -> tuple[Array, Array]:
        """`FindNotes` in the tables of these ranks, which call it together. It changes nothing."""
        keys = find_keys(batch)
        beliefs = read_from_holders(keys, self.linear.beliefs, ranks)
        notes = self._notes(keys.fields, beliefs)
        notes[self.linear.beliefs.split(beliefs)[1][:, 0] == ABSENT, -1] = NO_NOTE
        return keys.places, notes

    def _dense(self) -> dict[str, Array]:
        units, standards = self.linear.common.units, self.descent.standards()
        return {
            "bias": self.linear.common.outputs[:, BIAS].copy(),
            "origin": units.output_origin,
            "unit": units.output_unit,
            "slots": np.array(self.descent.slots.count),
            "spans": self.descent.slots.spans,
            "centres": standards.centres,
            "factors": standards.factors,
            "network": self.descent.mean_parameters,
            "trust": np.array(self._share),
            **self.stand_ins.to_saved(),
        }


def _split(blocks: list[NetworkRows], count: int) -> tuple[NetworkRows, list[NetworkRows]]:
    """The first rows as one block, and the rest as they are."""
    firsts: list[NetworkRows] = []
    rest = []
    for block in blocks:
        own = min(count, len(block.labels))
        count -= own
        if own or not firsts:
            firsts.append(block.part(slice(own)))
        if own < len(block.labels):
            rest.append(block.part(slice(own, None)))
    if len(firsts) == 1:
        return firsts[0], rest
    return NetworkRows(*map(np.concatenate, zip(*firsts, strict=True))), rest


def _columns(setup: Setup) -> dict[str, int]:
    """What an ID holds besides its beliefs."""
    outputs = loss_of(setup.schema).output_count
    return tally_columns(outputs) | mean_columns(outputs)
