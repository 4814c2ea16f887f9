"""A linear model whose weights are Gaussian beliefs, under a prior that each field learns."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.shards import count_shards, restore_share
from manyhot.checkpoint.store import RankParts
from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.rows import RowStream
from manyhot.models.ages import Ages
from manyhot.models.learner import SAMPLE_ROWS, Learner, PackedLearner, Pass, Setup
from manyhot.models.linear.beliefs import EARLIER, BeliefTable
from manyhot.models.linear.common import Common
from manyhot.models.linear.keys import FoundIds, find_keys
from manyhot.models.linear.lanes import Lanes
from manyhot.models.linear.loans import read_from_holders
from manyhot.models.linear.pieces import Companion, Piece
from manyhot.models.linear.schedule import Schedule
from manyhot.models.linear.scorer import LiveScorer, sum_rows
from manyhot.models.linear.update import update_kernel
from manyhot.models.losses import loss_of
from manyhot.models.saved import DENSE, WEIGHTS, SavedModel
from manyhot.models.settings import Settings
from manyhot.models.stand_ins import Sighting, StandIns, measure
from manyhot.threads import divide

# IDs age, and `max_rows` is enforced, once in this many rows. A step ends a piece, so a table
# without bounds takes fewer.
STEP_ROWS = 16384
_UNBOUNDED_STEP_ROWS = 65536
_LEAST_STEP_ROWS = 64
_STEPS_BEFORE_FORGETTING = 8
# With more workers, the caller's thread could not both cut the pieces and take their outputs.
_MOST_WORKERS_FED_BY_CALLER = 3
# Each call of NumPy gives the GIL up, and among many threads then waits for it. So the work that
# must go in order is done for several pieces at once.
_ROWS_AT_ONCE, _MOST_PIECES_AT_ONCE = 1 << 16, 8
COMMON = "common"


class LinearLearner(Learner):
    """The linear model in training. A piece of rows borrows beliefs, updates and returns them.

    `schedule` tells where pieces end, and `lanes` how several are learned at once. An ID has
    `more` columns for a model that is built on this one.
    """

    def __init__(self, setup: Setup, common: Common, more: Mapping[str, int]) -> None:
        self.setup = setup
        self.common = common
        self.loss = loss = loss_of(setup.schema)
        self.baseline = loss.baseline()
        self.ages = Ages()
        self._output_count = len(common.outputs)
        self.beliefs = BeliefTable(self._output_count, setup.settings, more)
        self._schedule = Schedule(common.row_features, self._output_count, setup.ranks.size)
        self._step = 0
        self._update = update_kernel(loss)
        self._step_rows = STEP_ROWS if setup.settings.max_rows else _UNBOUNDED_STEP_ROWS
        if forget_after := setup.settings.forget_after:
            wanted = forget_after // _STEPS_BEFORE_FORGETTING
            self._step_rows = min(max(wanted, _LEAST_STEP_ROWS), STEP_ROWS)

    @classmethod
    def new(cls, setup: Setup, sample: Batch, **more: int) -> "LinearLearner":
        schema = setup.schema
        fields = len(schema.field_names)
        sample = sample.slice(0, SAMPLE_ROWS)
        common = Common.for_sample(sample, loss_of(schema), fields, setup.settings.l1)
        common.priors.hold_sliding_lists(sample, schema)
        learner = cls(setup, common, more)
        learner.baseline.begin(sample)
        return learner

    @classmethod
    def load(cls, setup: Setup, saved: SavedModel, **more: int) -> "LinearLearner":
        state = saved.state.learner
        (common,) = saved.source.parts(COMMON)
        learner = cls(setup, Common.from_saved(common, setup.settings.l1), more)
        learner.baseline.restore(state["baseline"])
        learner.ages = Ages.from_saved(state["ages"])
        learner._step = state["step"]
        # An entry rule draws by these. Before format version 3 all ranks had the same.
        lookups = np.ravel(state["lookups"])
        learner.beliefs.shards[0].lookups = int(lookups[setup.ranks.rank % len(lookups)])
        if not learner._schedule.is_in_turn(learner.baseline.rows):
            learner._divide_table()
        if state["keeps_earlier"]:
            learner.beliefs.keep_earlier()
        restore_share(saved.source, WEIGHTS, state["shards"], learner.beliefs, setup.ranks)
        return learner

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        for pieces in _in_runs(self.learn_pieces(batches, where), _ROWS_AT_ONCE):
            rows = Batch.join_without_features([piece.rows for piece in pieces])
            raw = np.concatenate([piece.outputs for piece in pieces])
            yield rows, rows.with_bases(self.loss.shaped(self.common.units.outputs(raw)))

    def learn_pieces(
        self, batches: Iterable[Batch], where: Pass, companion: Companion | None = None
    ) -> Iterator[Piece]:
        self._enter(where)
        ranks, workers = self.setup.ranks, self.workers()
        pieces = self._pieces(RowStream(batches), where, companion)
        if ranks.size == 1 and workers > _MOST_WORKERS_FED_BY_CALLER:
            pieces = in_background(self._with_targets(pieces, where, _ROWS_AT_ONCE))
        else:
            pieces = self._with_targets(pieces, where, 1)
        lanes = Lanes(
            self.beliefs, self.common, self._schedule, self._update, ranks.channel(), companion
        )
        for is_alone, stretch in itertools.groupby(pieces, lambda piece: piece.is_alone):
            if not is_alone:
                self._divide_table()
            yield from lanes.learn(stretch, workers)

    def workers(self) -> int:
        """The threads that learn besides the caller's. All ranks call it together."""
        ranks, (_, workers) = self.setup.ranks, divide(self.setup.threads)
        # Ranks must run equally far ahead. One worker learns while another waits for an exchange.
        return max(min(ranks.gather("the threads", workers)), 2) if ranks.size > 1 else workers

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        return rows + self._schedule.rows_to_pause(*self._position(where, self.baseline.rows, rows))

    def beliefs_about(self, keys: FoundIds) -> Array:
        """A copy, for validation rows. All ranks call it together."""
        return read_from_holders(keys, self.beliefs, self.setup.ranks)

    def outputs(self, batch: Batch) -> Array:
        chosen, own = batch.own_rows()
        keys = find_keys(own)
        evidence, precision = self.beliefs.split(self.beliefs_about(keys))
        weights = self.common.weights(keys.fields, evidence, precision.clip(min=0))
        weights = weights.take(keys.places, 0)
        self.common.stand_ins.fill(own, (precision[:, 0] >= 0).take(keys.places), weights)
        sums = self.setup.ranks.fill_in(sum_rows(own, weights), chosen, len(batch))
        outputs: Array = self.common.biases + sums * self.output_unit
        return batch.with_bases(self.loss.shaped(outputs))

    @property
    def output_unit(self) -> Array:
        return self.common.units.output_unit

    @property
    def stand_ins(self) -> StandIns:
        return self.common.stand_ins

    @stand_ins.setter
    def stand_ins(self, stand_ins: StandIns) -> None:
        self.common.stand_ins = stand_ins

    def measure_stand_ins(self, own: Batch) -> StandIns:
        """The less a weight is known, the rarer its ID."""
        keys = find_keys(own)
        evidence, precision = self.beliefs.split(self.beliefs_about(keys))
        precision = precision.clip(min=0)
        weights = self.common.weights(keys.fields, evidence, precision)
        priors = self.common.priors.precisions.take(keys.fields, 0)
        sighting = Sighting(own, keys.places, weights, 1 / (precision + priors).mean(1))
        return measure(sighting, self.setup.schema, self.setup.ranks)

    def shift(self, change: Array | float) -> None:
        self.common.shift(change)

    def host_table(self) -> BeliefTable:
        return self.beliefs

    def scorer(self) -> LiveScorer:
        return LiveScorer(self.beliefs, self.common)

    def finish(self) -> None:
        self.beliefs.drop_earlier()
        first_step = None
        if idle_rows := self.setup.settings.forget_after:
            self._end_step(self.baseline.rows)
            first_step = self.ages.sweep(idle_rows, self.baseline.rows)
        for shard in self.beliefs.shards:
            shard.step = self._step
            shard.enforce_max_rows(self.setup.ranks)
            if first_step is not None:
                shard.evict(self._step - first_step, None)

    def sizes(self) -> dict[str, int]:
        table = self.beliefs
        own = {"ids": len(table), "waiting_ids": table.waiting, "memory_bytes": table.nbytes}
        return {name: self.setup.ranks.total(size) for name, size in own.items()}

    @contextlib.contextmanager
    def packed(self) -> Iterator[PackedLearner]:
        common = self.common
        state = {
            "baseline": self.baseline.to_saved(),
            "ages": self.ages.to_saved(),
            "shards": count_shards(self.beliefs, self.setup.ranks),
            "step": self._step,
            "lookups": self.setup.ranks.gather("a save", self.beliefs.shards[0].lookups),
            "keeps_earlier": EARLIER in self.beliefs.spans,
        }
        # In the unit of the noise, weights suit half precision whatever the labels' size.
        scale = self._saved_scale()
        per_scale = (common.units.output_unit / scale).astype(np.float32)

        def weights(part: Part) -> Array:
            scaled: Array = common.weights(part["field"], part["evidence"], part["precision"])
            scaled *= per_scale
            return scaled

        groups: dict[str, Iterable[Part]] = {
            DENSE: [common.for_scoring(scale)],
            COMMON: [common.to_saved()],
            WEIGHTS: self.saved_table(weights),
        }
        yield PackedLearner(state, {WEIGHTS: self._output_count}, groups)

    def saved_table(self, weights: Callable[[Part], Array]) -> RankParts:
        """This rank's parts, each with what scoring is to read of its IDs."""
        parts = self.beliefs.parts(lambda x: {**x, "weight": weights(x)}, self.setup.threads)
        return RankParts(parts)

    def _saved_scale(self) -> Array:
        """A power of two, so that dividing by it rounds nothing."""
        units = self.common.units.output_unit
        scale: Array = units * np.exp2(np.round(np.log2(self.common.noise / units)))
        return scale

    def _enter(self, where: Pass) -> None:
        """Pass n learns at weight 1/n and discounts the others to match, so a row counts once."""
        self.common.set_repeating(not where.is_first)
        if not where.is_starting:
            return
        if where.repeats:
            share = where.number / (where.number + 1)
            self.beliefs.discount(share)
            self.common.discount(share)
        elif where.is_first and where.may_repeat and self.baseline.rows:
            self.beliefs.keep_earlier()
            self.common.keep_earlier()

    def _divide_table(self) -> None:
        """Shard the table, so that several pieces can be at it. Ranks are shards themselves."""
        if self.setup.ranks.size == 1:
            self.beliefs.divide()

    def _position(self, where: Pass, rows_met: int, done: int) -> tuple[int, int]:
        """What `Schedule` takes, so many rows on from `where`."""
        if where.repeats:
            return rows_met, (where.rows or 0) - (where.rows_left or 0) + done
        known = where.rows_known(rows_met) + done
        return known, known

    def _pieces(self, rows: RowStream, where: Pass, companion: Companion | None) -> Iterator[Piece]:
        """The rows, cut into pieces that still lack their targets."""
        schedule, rows_met, done = self._schedule, self.baseline.rows, 0
        # Ranks must cut alike, and each knows only its own rows' features.
        most_features = schedule.most_features if self.setup.ranks.size == 1 else None
        while True:
            known, place = self._position(where, rows_met, done)
            size = schedule.piece_rows(known, place)
            if where.is_first:
                size = min(size, self._step_rows - place % self._step_rows)
            if companion:
                size = min(size, companion.most_rows(known))
            if not (batches := rows.take_within(size, most_features)):
                return
            piece = Piece(batches, known, where.is_first, self._step, schedule.is_in_turn(known))
            done += len(piece)
            ends_step = where.is_first and (rows_met + done) % self._step_rows == 0
            # Evicting moves rows, so no piece may be outstanding meanwhile.
            piece.evicts = ends_step and self.setup.settings.max_rows is not None
            can_pause = not schedule.rows_to_pause(*self._position(where, rows_met, done))
            piece.ends_round = piece.is_alone or piece.evicts or can_pause
            if ends_step:
                self._end_step(rows_met + done)
            yield piece

    def _with_targets(self, pieces: Iterable[Piece], where: Pass, at_once: int) -> Iterator[Piece]:
        """The baseline must take the rows in turn, but any number `at_once` give the same."""
        for run in _in_runs(pieces, at_once):
            rows = Batch.join_without_features([batch for piece in run for batch in piece.own])
            labels, weights, bases = self.baseline.bounded_targets(rows, first_pass=where.is_first)
            labels = self.common.units.labels(labels.reshape(len(rows), -1))
            weights /= where.repeats + 1
            start = 0
            for piece in run:
                span = slice(start, start := start + len(piece))
                piece.take_targets(
                    rows.slice(span.start, span.stop), (labels[span], weights[span], bases[span])
                )
            # So that each piece's features can go as soon as it is learned.
            while run:
                yield run.pop(0)

    def _end_step(self, rows: int) -> None:
        self._step += 1
        self.ages.mark(rows, self._step)


def learn_sample(
    schema: Schema, sample: Batch, settings: Settings | None = None
) -> tuple[LinearLearner, Array]:
    """A new model that has learned these rows once, and its progressive outputs for them."""
    learner = LinearLearner.new(Setup(schema, settings or Settings()), sample)
    return learner, np.concatenate([outputs for _, outputs in learner.learn([sample], Pass())])


def _in_runs(pieces: Iterable[Piece], rows: int) -> Iterator[list[Piece]]:
    """Lists of at least so many rows, but for the last."""
    run: list[Piece] = []
    for piece in pieces:
        run.append(piece)
        if sum(map(len, run)) >= rows or len(run) == _MOST_PIECES_AT_ONCE:
            yield run
            run = []
    if run:
        yield run
