"""Train a stack: the linear model learns rows, and the network what it had made of them before."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import Shard
from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.models.learner import Learner, PackedLearner, Pass, Setup
from manyhot.models.linear.keys import Keys, find_keys
from manyhot.models.linear.layout import ABSENT, BIAS, Examples
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.linear.sharded import learner_class
from manyhot.models.losses import loss_of
from manyhot.models.saved import DENSE, WEIGHTS, SavedModel
from manyhot.models.stack import new_values
from manyhot.models.stack.descent import Descent, Lesson
from manyhot.models.stack.notes import NO_NOTE, Tallies, note_width, tally_columns
from manyhot.models.stack.orders import Orders, order_columns
from manyhot.models.stack.rounds import Noted, Round, Schedule
from manyhot.models.stack.scorer import StackScorer, slots_of
from manyhot.models.stack.slots import Slots
from manyhot.models.stack.trust import Trust, share_slopes
from manyhot.models.stand_ins import StandIns
from manyhot.models.typical import set_stand_ins
from manyhot.table.cpu.table import Table

# Crosses give a row many fairly common features. Were each to leave its share to the intercept,
# the errors of doing so would add up. So only features of nearly all rows do.
_LEAST_COMMON = 0.9
# Counts from a smaller share of the rows are too rough to be projected further.
_LEAST_FULLNESS = 0.01
# The network's effect on the level is followed on one row in so many, over the last of so many
# parts of the rows.
_LEVEL_STRIDE = 8
_LEVEL_MEMORY = 8
# The group of what only training needs of the network.
NETWORK = "network"


class StackLearner(Learner):
    """The linear model learns a round of rows, and then the network does, from notes on them."""

    def __init__(
        self, setup: Setup, linear: LinearLearner, descent: Descent, schedule: Schedule
    ) -> None:
        self.setup = setup
        self.linear = linear
        linear.common.least_common = _LEAST_COMMON
        self.loss = linear.loss
        self.baseline = linear.baseline
        self.descent = descent
        self.tallies = Tallies.new(linear.loss)
        self._schedule = schedule
        self.orders = Orders.new(linear)
        self.trust = Trust()
        # The latest rows' mean prediction before they were learned, without and with the network.
        self.levels = np.zeros((2, linear.loss.output_count))
        self.stand_ins = StandIns.none(note_width(linear.loss.output_count))

    @staticmethod
    def new(setup: Setup, sample: Batch) -> "StackLearner":
        linear = learner_class(setup).new(setup, sample, **_columns(setup))
        slots = Slots.for_schema(setup.schema, linear.loss.output_count)
        descent = Descent.new(slots, setup.settings.unsigned_seed)
        return StackLearner(setup, linear, descent, Schedule.for_sample(sample, slots))

    @staticmethod
    def load(setup: Setup, saved: SavedModel) -> "StackLearner":
        linear = learner_class(setup).load(setup, saved, **_columns(setup))
        (arrays,) = saved.source.parts(NETWORK)
        dense = saved.dense()
        descent = Descent.from_saved(slots_of(dense), arrays)
        learner = StackLearner(setup, linear, descent, Schedule(int(arrays["most_round_rows"])))
        learner.stand_ins = StandIns.from_saved(dense, note_width(linear.loss.output_count))
        learner.levels[:] = arrays.get("levels", 0)
        learner.tallies.total[:] = arrays["tally"]
        learner.orders = Orders.from_saved(linear, arrays)
        learner.trust = Trust(np.array(arrays["trust_slopes"]), bool(arrays["is_validated"]))
        return learner

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        if self._is_grouped:
            # Where equal rows are grouped, a row's notes are those of its twin with the other
            # label. The network would learn that, and so it stays at zero.
            yield from self.linear.learn(batches, where)
            return
        rounds = self._teach_linear(batches, replace(where, anew=True))
        # The linear model never waits for the network. Ranks must talk from one thread, though.
        if self.setup.threads > 1 and self.setup.ranks.size == 1:
            rounds = in_background(rounds)
        for learned in rounds:
            yield self._teach_network(learned, where)

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        if self._is_grouped:
            return self.linear.rows_to_pause(rows, where)
        where = replace(where, anew=True)
        known, total = where.rows_known(self.baseline.rows), 0
        while total < rows:
            total += self._schedule.next_rows(known + total, where)
        return self.linear.rows_to_pause(total, where)

    def tune(self, batches: Iterable[Batch]) -> dict[str, float]:
        scorer, slopes = self.scorer(), np.zeros(2)
        units = self.linear.common.units
        one_row = self.baseline.weight / self.baseline.rows
        for batch in batches:
            own = self.baseline.absorbed(batch.own_rows()[1])
            linear, corrections = scorer.parts(own, *self._shared_notes(own))
            labels = units.labels(own.labels if own.labels.ndim > 1 else own.labels[:, None])
            bases = np.zeros(len(own)) if own.bases is None else own.bases
            lesson = Lesson(linear, linear, bases, labels, own.weights / one_row)
            slopes += share_slopes(self.loss, lesson, corrections)
        self.trust = Trust(self._in_rows(slopes, self._dispersion()), is_validated=True)
        return {"trust": self.trust.share}

    def adopt(self, tuned: Mapping[str, Any]) -> None:
        self.trust = Trust.of_share(tuned["trust"])

    def outputs(self, batch: Batch) -> Array:
        scorer = self.scorer()
        chosen, own = batch.own_rows()
        raw = scorer.raw(own, *self._shared_notes(own))
        return scorer.finished(self._of_all_ranks(raw, chosen, len(batch)), batch)

    def outputs_for_learned(self, batch: Batch) -> Array:
        """The network would take these rows' own labels in their notes for strong evidence.

        So it adds only what it has lately added to the level of rows before they were learned.
        """
        without, with_network = self.loss.unlink(self.levels)
        added = (with_network - without) * self.linear.common.units.output_unit
        outputs: Array = self.linear.outputs(batch) + added
        return outputs

    def take_as_typical(self, batches: Iterable[Batch]) -> None:
        set_stand_ins(self, batches, self.linear.common.units.output_unit)

    def measure_stand_ins(self, own: Batch) -> StandIns:
        keys = find_keys(own)
        return self._measure(own, keys.places, keys.fields, self.linear.beliefs_about(keys))

    def shift(self, change: Array | float) -> None:
        self.linear.shift(change)
        self.descent.shift_linear(change / self.linear.common.units.output_unit)

    def host_table(self) -> Table:
        return self.linear.table

    def scorer(self) -> StackScorer:
        return StackScorer(self._dense(), self._own_notes)

    def finish(self) -> None:
        self.linear.finish()
        self.trust = replace(self.trust, is_validated=False)

    def sizes(self) -> dict[str, int]:
        sizes = self.linear.sizes()
        sizes["memory_bytes"] += self.descent.state.nbytes
        return sizes | {"network_percent": round(100 * self._share)}

    @contextlib.contextmanager
    def packed(self) -> Iterator[PackedLearner]:
        def with_notes(part: Part) -> Part:
            if "evidence" not in part:
                return part  # These IDs are waiting.
            beliefs = np.hstack([part[name] for name in self.linear.beliefs.columns])
            return {**part, "weight": self._notes(part["field"], beliefs)}

        network = {
            **self.descent.to_saved(),
            **self.orders.to_saved(),
            "most_round_rows": np.array(self._schedule.most_rows),
            "levels": self.levels,
            "tally": self.tallies.total,
            "trust_slopes": self.trust.slopes,
            "is_validated": np.array(self.trust.is_validated),
        }
        with self.linear.packed() as linear:
            groups = {
                **linear.groups,
                DENSE: [self._dense()],
                NETWORK: [network],
                WEIGHTS: Shard(map(with_notes, self.linear.table.parts())),
            }
            tables = {WEIGHTS: note_width(self.loss.output_count)}
            yield PackedLearner(linear.state, tables, groups)

    def _teach_linear(self, batches: Iterable[Batch], where: Pass) -> Iterator[Round]:
        if where.is_starting:
            self.orders.begin(where)
        known = where.rows_known(self.baseline.rows)

        def round_after(rows: int) -> Round:
            fullness = 1.0
            if where.rows_left:
                fullness = (known + rows) / (known + where.rows_left)
            return Round(known + rows, self._dispersion(), max(fullness, _LEAST_FULLNESS))

        present = round_after(0)
        # The rows being learned, and their beliefs, which the linear model updates in place.
        watched: list[tuple[Examples, Array]] = []

        def watch(examples: Examples, keys: Keys, beliefs: Array) -> None:
            notes = self._notes(keys.fields, beliefs, present.fullness)
            notes[self._seen(beliefs) == 0, -1] = NO_NOTE
            present.noted.append(Noted(examples, notes, self.stand_ins.vectors, self._biases()))
            watched.append((examples, beliefs))
            self.tallies.add(examples, beliefs, self.setup.ranks)

        rows = 0
        for batch, _ in self.linear.learn(self._schedule.cut(batches, known, where), where, watch):
            self._follow_round(*watched.pop(), present.fullness)
            present.batches.append(batch)
            rows += len(batch)
            if len(present) >= self._schedule.next_rows(present.rows_before, where):
                yield present
                present = round_after(rows)
        if present.batches:
            yield present
        if rows == where.rows_left:
            self.orders.end(where)

    def _follow_round(self, examples: Examples, beliefs: Array, fullness: float) -> None:
        """So that the network meets new values in training as it will when it scores."""
        rows = new_values.sample_of(examples)
        places = np.arange(len(rows.ids), dtype=np.int32)
        found = self._measure(rows, places, rows.fields, beliefs[rows.ids], fullness)
        self.stand_ins = self.stand_ins.followed_by(found, self.setup.ranks.total(len(rows)))

    def _measure(
        self, rows: Batch, places: Array, fields: Array, beliefs: Array, fullness: float = 1.0
    ) -> StandIns:
        notes = self._notes(fields, beliefs, fullness)
        return new_values.stand_ins_for(rows, places, notes, self._seen(beliefs), self.setup)

    def _seen(self, beliefs: Array) -> Array:
        return beliefs[:, self.linear.table.columns["seen"].start]

    def _teach_network(self, learned: Round, where: Pass) -> tuple[Batch, Array]:
        """Returns the rows, with their outputs from before either part had learned them."""
        batch, lesson = learned.whole(self.descent.slots)
        chosen, _ = batch.own_rows()
        step_rows = learned.step_rows
        ends = chosen.searchsorted(np.arange(step_rows, len(batch) + step_rows, step_rows))
        # The later a row is in its pass, the more its notes are like those that will be scored.
        stressed = lesson._replace(weights=lesson.weights * learned.fullness)
        corrections = self.descent.learn(stressed, ends, step_rows, self.loss, self.setup.ranks)
        self._follow_levels(lesson, len(batch) / (learned.rows_before + len(batch)))

        raw = self._of_all_ranks(lesson.linear + self.trust.share * corrections, chosen, len(batch))
        if where.is_first and not self.trust.is_validated:
            slopes = self._in_rows(share_slopes(self.loss, lesson, corrections), learned.dispersion)
            self.trust.follow(slopes, len(batch), learned.rows_before + len(batch))
        return batch, batch.with_bases(self.loss.shaped(self.linear.common.units.outputs(raw)))

    def _follow_levels(self, lesson: Lesson, share_of_rows: float) -> None:
        some = Lesson(*(part[::_LEVEL_STRIDE] for part in lesson))
        linear = some.linear + some.bases[:, None]
        corrected = linear + self.trust.share * self.descent.mean_corrections(some.inputs)
        weights = some.weights.astype(np.float64)
        sums = np.array([weights @ self.loss.link(outputs) for outputs in (linear, corrected)])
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

    def _in_rows(self, slopes: Array, dispersion: float) -> Array:
        """The slopes of the likelihood over all ranks, from those of this rank's loss."""
        return self.setup.ranks.all_reduce(slopes) / dispersion

    def _dispersion(self) -> float:
        common = self.linear.common
        return float(np.square(common.noise / common.units.output_unit).mean())

    def _of_all_ranks(self, own: Array, chosen: Array, rows: int) -> Array:
        everyone = np.zeros((rows, own.shape[1]))
        everyone[chosen] = own
        return self.setup.ranks.all_reduce(everyone)

    def _biases(self) -> Array:
        return self.linear.common.outputs[:, BIAS].copy()

    def _notes(self, fields: Array, beliefs: Array, fullness: float = 1.0) -> Array:
        return self.tallies.notes(self.linear.common, fields, beliefs, fullness)

    def _own_notes(self, batch: Batch) -> tuple[Array, Array]:
        """From this process's table, which is left as it is."""
        keys, beliefs = find_keys(batch), self.linear.beliefs
        found = beliefs.read(beliefs.table.find(keys.fields, keys.ids))
        return self._notes_to_score(keys, found)

    def _shared_notes(self, batch: Batch) -> tuple[Array, Array]:
        """From the tables of all ranks, which call it together."""
        keys = find_keys(batch)
        return self._notes_to_score(keys, self.linear.beliefs_about(keys))

    def _notes_to_score(self, keys: Keys, beliefs: Array) -> tuple[Array, Array]:
        notes = self._notes(keys.fields, beliefs)
        notes[self.linear.beliefs.split(beliefs)[1][:, 0] == ABSENT, -1] = NO_NOTE
        return keys.places, notes

    def _dense(self) -> dict[str, Array]:
        units, standards = self.linear.common.units, self.descent.standards()
        return {
            "bias": self._biases(),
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


def _columns(setup: Setup) -> dict[str, int]:
    """What an ID holds besides its beliefs."""
    outputs = loss_of(setup.schema).output_count
    return tally_columns(outputs) | order_columns(outputs)
