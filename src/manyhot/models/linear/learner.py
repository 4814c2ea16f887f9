"""A linear model whose weights are Gaussian beliefs, under a prior that each field learns."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.shards import count_shards, restore_share
from manyhot.checkpoint.store import Shard
from manyhot.data.background import in_background, in_parallel
from manyhot.data.batch import Batch
from manyhot.models.ages import Ages
from manyhot.models.learner import Learner, PackedLearner, Pass, Setup
from manyhot.models.linear.beliefs import EARLIER, BeliefTable, Claim
from manyhot.models.linear.common import Common
from manyhot.models.linear.features import Scratch
from manyhot.models.linear.keys import Keys, find_keys
from manyhot.models.linear.layout import Examples
from manyhot.models.linear.priors import next_stretch
from manyhot.models.linear.scorer import LiveScorer
from manyhot.models.linear.sliding import SLIDING_PRECISION, sliding_lists
from manyhot.models.linear.update import BIAS_MEMORY_BESIDE_TIMES, WORK_ROWS, update_kernel
from manyhot.models.losses import loss_of
from manyhot.models.saved import DENSE, WEIGHTS, SavedModel
from manyhot.models.stand_ins import Sighting, StandIns, measure
from manyhot.models.typical import set_stand_ins
from manyhot.table.cpu.table import Table

# A new model takes the size of a row, and the unit of its labels, from this many rows.
SAMPLE_ROWS = 1000
# IDs age, and `max_rows` is enforced, once in this many rows. A step ends a round, so a table
# without bounds takes fewer.
STEP_ROWS = 16384
_UNBOUNDED_STEP_ROWS = 65536
_LEAST_STEP_ROWS = 64
_STEPS_BEFORE_FORGETTING = 8
# A round borrows beliefs for at most this many features, times outputs.
_MAX_ROUND_NUMBERS = 1 << 22
COMMON = "common"

# It is shown a round's rows and IDs before they are learned, and may change its own columns.
Watch = Callable[[Examples, Keys, Array], None]


class _RoundLabels(NamedTuple):
    """The labels, weights and bases of `Examples`, and how many rows were met before them."""

    rows_before: int
    labels: Array
    weights: Array
    bases: Array


class LinearLearner(Learner):
    """It learns in rounds: borrow the beliefs that some rows need, update them, give them back.

    Within a round each row sees all that the rows before it have taught, so the result does not
    depend on how rows are batched. An ID has `more` columns for a model that is built on this one.
    """

    def __init__(self, setup: Setup, common: Common, more: Mapping[str, int]) -> None:
        self.setup = setup
        self.common = common
        if any(column.role == "time" for column in setup.schema.columns):
            common.bias_memory = BIAS_MEMORY_BESIDE_TIMES
        self.loss = loss = loss_of(setup.schema)
        self.baseline = loss.baseline()
        self.ages = Ages()
        self._output_count = len(common.outputs)
        self.beliefs = BeliefTable(self._output_count, setup.settings, more)
        self.table = self.beliefs.table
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
        common.priors.hold(sliding_lists(sample, schema), SLIDING_PRECISION)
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
        table = learner.table
        table.step = state["step"]
        table.lookups = state["lookups"]
        if state["keeps_earlier"]:
            learner.beliefs.keep_earlier()
        restore_share(saved.source, WEIGHTS, state["shards"], table, setup.ranks)
        return learner

    def learn(
        self, batches: Iterable[Batch], where: Pass, watch: Watch | None = None
    ) -> Iterator[tuple[Batch, Array]]:
        self._enter(where)
        claims = self._claims(batches, where)
        # Evicting moves rows, so under `max_rows` a round must be learned before the next is found.
        if self.setup.threads > 1 and self.table.max_rows is None:
            claims = in_background(claims)
        for claim, targets in claims:
            yield claim.batch, self._learn_round(claim, targets, where, watch)

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        """Learning can pause after any row."""
        return rows

    def beliefs_about(self, keys: Keys) -> Array:
        """A copy, for validation rows. All ranks call it together."""
        return self.beliefs.read(self.table.find(keys.fields, keys.ids))

    def outputs(self, batch: Batch) -> Array:
        return self.scorer().outputs(batch)

    def take_as_typical(self, batches: Iterable[Batch]) -> None:
        set_stand_ins(self, batches, self.common.units.output_unit)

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

    def host_table(self) -> Table:
        return self.table

    def scorer(self) -> LiveScorer:
        return LiveScorer(self.beliefs, self.common)

    def finish(self) -> None:
        self.beliefs.drop_earlier()
        self.table.enforce_max_rows(self.setup.ranks)
        if idle_rows := self.setup.settings.forget_after:
            self._end_step(self.baseline.rows)
            if (first_step := self.ages.sweep(idle_rows, self.baseline.rows)) is not None:
                self.table.evict(self.table.step - first_step, None)

    def sizes(self) -> dict[str, int]:
        table = self.table
        own = {"ids": len(table), "waiting_ids": table.waiting, "memory_bytes": table.nbytes}
        return {name: self.setup.ranks.total(size) for name, size in own.items()}

    @contextlib.contextmanager
    def packed(self) -> Iterator[PackedLearner]:
        common = self.common
        state = {
            "baseline": self.baseline.to_saved(),
            "ages": self.ages.to_saved(),
            "shards": count_shards(self.table, self.setup.ranks),
            "step": self.table.step,
            "lookups": self.table.lookups,
            "keeps_earlier": EARLIER in self.table.columns,
        }
        # In the unit of the noise, weights suit half precision whatever the labels' size.
        scale = self._saved_scale()
        per_scale = (common.units.output_unit / scale).astype(np.float32)

        def with_weights(part: Part) -> Part:
            if "evidence" not in part:
                return part  # These IDs are waiting.
            weights = common.weights(part["field"], part["evidence"], part["precision"])
            return {**part, "weight": weights * per_scale}

        groups: dict[str, Iterable[Part]] = {
            DENSE: [common.for_scoring(scale)],
            COMMON: [common.to_saved()],
            WEIGHTS: Shard(map(with_weights, self.table.parts())),
        }
        yield PackedLearner(state, {WEIGHTS: self._output_count}, groups)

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

    def _claims(
        self, batches: Iterable[Batch], where: Pass
    ) -> Iterator[tuple[Claim, _RoundLabels]]:
        rows = self.baseline.rows if where.is_first else 0
        pieces = self._cut(batches, rows)
        for batch, keys in _with_keys(pieces, self.setup.threads):
            yield (
                self.beliefs.claim(batch, keys, counting=where.is_first),
                self._targets(batch, where),
            )
            rows += len(batch)
            if where.is_first and rows % self._step_rows == 0:
                self._end_step(rows)

    def _cut(self, batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
        """So that no round passes the end of a step, or borrows too much."""
        most_features = _MAX_ROUND_NUMBERS // self._output_count
        for batch in batches:
            start = 0
            while start < len(batch):
                fitting = batch.offsets.searchsorted(batch.offsets[start] + most_features, "right")
                step_end = start + self._step_rows - rows % self._step_rows
                stop = min(max(int(fitting) - 1, start + 1), step_end)
                yield batch if stop - start == len(batch) else batch.slice(start, stop)
                rows += stop - start
                start = stop

    def _learn_round(
        self, claim: Claim, targets: _RoundLabels, where: Pass, watch: Watch | None
    ) -> Array:
        batch, keys = claim.batch, claim.keys
        rows_before, labels, weights, bases = targets
        beliefs = self.beliefs.read(claim.rows)
        features = batch.offsets, batch.fields, keys.places, claim.values
        examples = Examples(*features, labels, weights, bases)
        if watch:
            watch(examples, keys, beliefs)
        ages = self._ages(rows_before, len(batch), where)
        scratch = self._scratch(batch)
        outputs = np.empty((len(batch), self._output_count))
        shared = self.common.shared

        start = 0
        while start < len(batch):
            stop, tunes_priors, ends_in_step = len(batch), False, False
            if where.is_first:
                end, tunes_priors, ends_in_step = next_stretch(rows_before + start)
                ends_in_step &= end - rows_before <= stop
                stop = min(end - rows_before, stop)
            self._update(
                start, stop, examples, beliefs, shared, ages, tunes_priors, scratch, outputs
            )
            if ends_in_step:
                self.common.step()
            start = stop

        self.beliefs.write(claim.rows, beliefs)
        return self._finished(outputs, batch)

    def _finished(self, raw: Array, batch: Batch) -> Array:
        return batch.with_bases(self.loss.shaped(self.common.units.outputs(raw)))

    def _targets(self, batch: Batch, where: Pass) -> _RoundLabels:
        rows_before = self.baseline.rows
        labels, weights, bases = self.baseline.tamed(batch, first_pass=where.is_first)
        labels = self.common.units.labels(labels.reshape(len(batch), -1))
        return _RoundLabels(rows_before, labels, weights / (where.repeats + 1), bases)

    def _ages(self, rows_before: int, count: int, where: Pass) -> Array:
        if where.is_first:
            return np.arange(rows_before, rows_before + count)
        # These rows are no newer than those of the pass before, so the intercept forgets none.
        return np.full(count, np.iinfo(np.int32).max)

    def _scratch(self, batch: Batch) -> tuple[Array, Scratch]:
        count = self._output_count
        widest = int((batch.offsets[1:] - batch.offsets[:-1]).max(initial=0))
        return np.empty((WORK_ROWS, count)), Scratch.for_rows(count, widest)

    def _end_step(self, rows: int) -> None:
        self.table.end_step(self.setup.ranks)
        self.ages.mark(rows, self.table.step)


def _with_keys(batches: Iterable[Batch], threads: int) -> Iterator[tuple[Batch, Keys]]:
    if threads == 1:
        return ((batch, find_keys(batch)) for batch in batches)
    # The other threads are reading and learning.
    return in_parallel(batches, lambda batch: [(batch, find_keys(batch))], threads // 2)
