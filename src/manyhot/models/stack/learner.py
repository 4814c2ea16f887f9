"""Train a stack: the linear model learns rows, and the network what it had made of them before."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import Shard
from manyhot.data.background import in_background
from manyhot.data.batch import Batch, own_rows
from manyhot.data.rows import RowStream
from manyhot.models.learner import Learner, PackedLearner, Pass, Setup
from manyhot.models.linear.keys import Keys, find_keys
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.linear.sharded import learner_class
from manyhot.models.linear.update import BIAS, Examples
from manyhot.models.losses import loss_of
from manyhot.models.saved import DENSE, WEIGHTS, SavedModel
from manyhot.models.stack.descent import Descent, Lesson
from manyhot.models.stack.notes import Tallies, note_width, tally_columns
from manyhot.models.stack.orders import Orders, order_columns
from manyhot.models.stack.scorer import StackScorer, slots_of
from manyhot.models.stack.slots import Slots
from manyhot.models.stack.trust import Trust, share_slopes
from manyhot.table.cpu.table import Table

# A round has up to this share of the rows before it, or of those of its pass if that is more,
# within bounds on its rows and inputs.
_ROWS_PER_ROUND_ROW = 8
_LEAST_ROUNDS_IN_PASS = 16
_ROUND_ROWS = 64, 8192
_MAX_ROUND_INPUTS = 1 << 20
# Likewise a step of the network.
_ROWS_PER_STEP_ROW = 1024
_STEP_ROWS = 256, 1024
# Crosses give a row many fairly common features. Were each to leave its share to the intercept,
# the errors of doing so would add up. So only features of nearly all rows do.
_LEAST_COMMON = 0.9
# The group of what only training needs of the network.
NETWORK = "network"


@dataclass
class _Round:
    """Some rows that the linear model has learned, and what it knew of this rank's before that."""

    batch: Batch
    rows_before: int
    dispersion: float
    lessons: list[Lesson] = field(default_factory=list)
    tallies: list[Array] = field(default_factory=list)


class StackLearner(Learner):
    """It learns in rounds, whose ends depend only on the number of rows before them.

    A row's notes are from the start of its round, so they hold neither its own label nor a later.
    """

    def __init__(
        self, setup: Setup, linear: LinearLearner, descent: Descent, tallies: Tallies
    ) -> None:
        self.setup = setup
        self.linear = linear
        linear.common.least_common = _LEAST_COMMON
        self.loss = linear.loss
        self.baseline = linear.baseline
        self.descent = descent
        self.tallies = tallies
        self.orders = Orders.new(linear)
        self.trust = Trust()

    @staticmethod
    def new(setup: Setup, sample: Batch) -> "StackLearner":
        linear = learner_class(setup).new(replace(setup, threads=1), sample, **_columns(setup))
        slots = Slots.for_schema(setup.schema, linear.loss.output_count)
        descent = Descent.new(slots, setup.settings.unsigned_seed)
        return StackLearner(setup, linear, descent, Tallies.new(linear.loss))

    @staticmethod
    def load(setup: Setup, saved: SavedModel) -> "StackLearner":
        linear = learner_class(setup).load(replace(setup, threads=1), saved, **_columns(setup))
        (arrays,) = saved.source.parts(NETWORK)
        descent = Descent.from_saved(slots_of(saved.dense()), arrays)
        tallies = Tallies(linear.loss, np.array(arrays["tally"]))
        learner = StackLearner(setup, linear, descent, tallies)
        learner.orders = Orders.from_saved(linear, arrays)
        learner.trust = Trust(np.array(arrays["trust_slopes"]), bool(arrays["is_validated"]))
        return learner

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        rounds = self._rounds(RowStream(batches), replace(where, anew=True))
        # The linear model never waits for the network. Ranks must talk from one thread, though.
        if self.setup.threads > 1 and self.setup.ranks.size == 1:
            rounds = in_background(rounds)
        for learned in rounds:
            yield learned.batch, self._teach_network(learned, where)

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        total = 0
        while total < rows:
            total += self._round_rows(self._rows_behind(where) + total, where)
        return total

    def tune(self, batches: Iterable[Batch]) -> dict[str, float]:
        scorer, slopes = self.scorer(), np.zeros(2)
        units = self.linear.common.units
        one_row = self.baseline.weight / self.baseline.rows
        for batch in batches:
            own = self.baseline.absorbed(self._own_rows(batch)[1])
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
        chosen, own = self._own_rows(batch)
        raw = scorer.raw(own, *self._shared_notes(own))
        return scorer.finished(self._of_all_ranks(raw, chosen, len(batch)), batch)

    def outputs_for_learned(self, batch: Batch) -> Array:
        """The network would take these rows' own labels in their notes for strong evidence."""
        return self.linear.outputs(batch)

    def shift(self, change: Array | float) -> None:
        self.linear.shift(change)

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
        return sizes | {"network_percent": round(100 * self.trust.share)}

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

    def _rounds(self, rows: RowStream, where: Pass) -> Iterator[_Round]:
        if where.is_starting:
            self.orders.begin(where)
        while batch := rows.next(self._round_rows(behind := self._rows_behind(where), where)):
            yield self._teach_linear(_Round(batch, behind, self._dispersion()), where)
            if where.rows_left is not None:
                where = replace(where, rows_left=where.rows_left - len(batch))
        if where.rows_left == 0:
            self.orders.end(where)

    def _teach_linear(self, learned: _Round, where: Pass) -> _Round:
        def watch(examples: Examples, keys: Keys, beliefs: Array) -> None:
            features = examples.fields, examples.places, examples.values
            notes = self._notes(keys.fields, beliefs)
            slots = self.descent.slots
            linear, inputs = slots.fill(examples.offsets, features, notes, self._biases())
            targets = examples.bases, examples.labels, examples.weights
            learned.lessons.append(Lesson(inputs, linear, *targets))
            learned.tallies.append(self.tallies.add(examples, beliefs))

        for _ in self.linear.learn([learned.batch], where, watch):
            pass
        self.tallies.total[:] += self.setup.ranks.all_reduce(np.sum(learned.tallies, 0))
        return learned

    def _teach_network(self, learned: _Round, where: Pass) -> Array:
        """Returns the rows' outputs from before either part had learned them."""
        batch, ranks = learned.batch, self.setup.ranks
        lesson = learned.lessons[0]
        if len(learned.lessons) > 1:
            lesson = Lesson(*map(np.concatenate, zip(*learned.lessons, strict=True)))
        chosen, _ = self._own_rows(batch)
        step_rows = _power_of_two(learned.rows_before // _ROWS_PER_STEP_ROW, *_STEP_ROWS)
        ends = chosen.searchsorted(np.arange(step_rows, len(batch) + step_rows, step_rows))
        corrections = self.descent.learn(lesson, ends, step_rows, self.loss, ranks)

        raw = self._of_all_ranks(lesson.linear + self.trust.share * corrections, chosen, len(batch))
        if where.is_first:
            slopes = self._in_rows(share_slopes(self.loss, lesson, corrections), learned.dispersion)
            self.trust.follow(slopes, len(batch), learned.rows_before + len(batch))
        return batch.with_bases(self.loss.shaped(self.linear.common.units.outputs(raw)))

    def _in_rows(self, slopes: Array, dispersion: float) -> Array:
        """The slopes of the likelihood over all ranks, from those of this rank's loss."""
        return self.setup.ranks.all_reduce(slopes) / dispersion

    def _dispersion(self) -> float:
        common = self.linear.common
        return float(np.square(common.noise / common.units.output_unit).mean())

    def _rows_behind(self, where: Pass) -> int:
        return replace(where, anew=True).rows_known(self.baseline.rows)

    def _round_rows(self, rows_behind: int, where: Pass) -> int:
        least, most = _ROUND_ROWS
        most = min(most, max(_MAX_ROUND_INPUTS // self.descent.slots.inputs, least))
        wanted = max(rows_behind // _ROWS_PER_ROUND_ROW, (where.rows or 0) // _LEAST_ROUNDS_IN_PASS)
        size = _power_of_two(wanted, least, most)
        return size - rows_behind % size

    def _own_rows(self, batch: Batch) -> tuple[Array, Batch]:
        return own_rows(batch) if self.setup.ranks.size > 1 else (np.arange(len(batch)), batch)

    def _of_all_ranks(self, own: Array, chosen: Array, rows: int) -> Array:
        everyone = np.zeros((rows, own.shape[1]))
        everyone[chosen] = own
        return self.setup.ranks.all_reduce(everyone)

    def _biases(self) -> Array:
        return self.linear.common.outputs[:, BIAS].copy()

    def _notes(self, fields: Array, beliefs: Array) -> Array:
        return self.tallies.notes(self.linear.common, fields, beliefs)

    def _own_notes(self, batch: Batch) -> tuple[Array, Array]:
        """From this process's table, which is left as it is."""
        keys, beliefs = find_keys(batch), self.linear.beliefs
        found = beliefs.read(beliefs.table.find(keys.fields, keys.ids))
        return keys.places, self._notes(keys.fields, found)

    def _shared_notes(self, batch: Batch) -> tuple[Array, Array]:
        """From the tables of all ranks, which call it together."""
        keys = find_keys(batch)
        return keys.places, self._notes(keys.fields, self.linear.beliefs_about(keys))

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
            "trust": np.array(self.trust.share),
        }


def _columns(setup: Setup) -> dict[str, int]:
    """What an ID holds besides its beliefs."""
    outputs = loss_of(setup.schema).output_count
    return tally_columns(outputs) | order_columns(outputs)


def _power_of_two(wanted: int, least: int, most: int) -> int:
    """The largest up to `wanted`, once that is within the bounds."""
    return 1 << (min(max(wanted, least), most).bit_length() - 1)
