"""Logistic or least-squares regression by FTRL-proximal, with no rate to tune.

The best rate differs twentyfold between logs, and shows only late in the pass. So eight lanes
with different rates learn side by side in each row, where they cost one vector operation and
one cache line, and a blend of them makes the prediction.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise

import numpy as np

from manyhot import rules
from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.shards import count_shards, restore_share
from manyhot.checkpoint.store import Shard
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.fusion.numba_printer import inline_rule
from manyhot.fusion.trace import trace
from manyhot.models.ages import Ages
from manyhot.models.learner import PackedLearner, Pass, Setup
from manyhot.models.linear.blend import PRIOR, TERMS, blend
from manyhot.models.linear.hot_ids import HotIds, Watch
from manyhot.models.linear.lanes import LANES, learn_kernel
from manyhot.models.linear.scorer import LiveScorer, bias_and_scale, with_folded
from manyhot.models.losses import LOSSES
from manyhot.models.losses.baseline import Targets
from manyhot.models.saved import DENSE, WEIGHTS, SavedModel
from manyhot.models.settings import Settings
from manyhot.table.cpu.table import Table

# With a small beta an ID's first step is a full one; with a large one, rare IDs stay near zero.
RATES = np.concatenate([np.geomspace(0.02, 1, LANES // 2), np.geomspace(0.05, 2, LANES // 2)])
BETAS = np.repeat([0.05, 2], LANES // 2)
# Squared loss on labels of unit variance curves about four times as much as logistic loss.
SQUARED_LANES = np.array([[0.35], [2]])
# IDs age, and `max_rows` is enforced, once in this many examples.
STEP_EXAMPLES = 16384
_BATCHES_AHEAD = 3


class LinearLearner:
    """The result depends on the examples and their order, never on how they are batched."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.settings = settings = setup.settings
        self.ranks = ranks = setup.ranks
        self.loss = LOSSES[setup.schema.loss]
        self.squared = squared = not self.loss.has_classes
        self.baseline, self.ages = self.loss.baseline(), Ages()
        columns = ["weight", "accumulator", "linear"][: 2 + (settings.l1 > 0)]
        self.table = Table(
            dict.fromkeys(columns, LANES),
            entry=settings.entry_rule(),
            max_rows=settings.max_rows,
            seed=settings.seed,
        )
        self._step_examples = STEP_EXAMPLES
        if settings.forget_after:
            self._step_examples = min(max(settings.forget_after // 8, 64), STEP_EXAMPLES)
        lanes = np.array([RATES, BETAS]) * (SQUARED_LANES if squared else 1)
        self._lanes = lanes.astype(np.float32)
        self._bias = np.zeros((3, LANES), np.float32)
        self._blend = PRIOR.copy()
        self._blend_system = np.zeros((TERMS, TERMS + 1))
        # Ranks learn in batches, whose steps wander less, and no rank holds all the hot IDs.
        self._hot = HotIds(active=ranks.size == 1)
        self._learn = _kernel(settings.l1 > 0)

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        fresh, overlap = where.is_first, self.setup.threads > 1 and self.ranks.size == 1
        table = self.table
        running: deque[Future[tuple[Batch, Array]]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for batch in self._hot.cut(self._cut_at_steps(batches) if fresh else batches):
                if fresh and table.next_row + len(batch.ids) > len(table.rows):
                    wait(running)  # Growth moves the rows.
                    table.reserve_rows((table.next_row + len(batch.ids)) * 5 // 4)
                rows = (table.admit if fresh else table.find)(batch.fields, batch.ids)
                seen = self.baseline.rows if fresh else None
                watch = self._hot.watch(batch, table)
                work = batch, rows, self.baseline.targets(batch, first_pass=fresh), seen, watch
                if overlap:
                    running.append(pool.submit(self._update, *work))
                else:
                    yield self._update(*work)
                if self._hot.is_time_to_choose:
                    wait(running)
                    self._hot.choose(table, self._bias)
                if fresh and self.baseline.rows % self._step_examples == 0:
                    if table.max_rows and max(len(table), table.waiting) > table.max_rows:
                        wait(running)  # So does eviction.
                    self._end_step()
                if len(running) > _BATCHES_AHEAD:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        """Learning can pause after any example."""
        return rows

    def outputs(self, batch: Batch) -> Array:
        return self.scorer().outputs(batch)

    def scorer(self) -> LiveScorer:
        return LiveScorer(self.table, self._blend, self._dense())

    def finish(self) -> None:
        """Bring the table within its bounds, at the end of a log."""
        self.table.enforce_max_rows(self.ranks)
        if idle_rows := self.settings.forget_after:
            self._end_step()
            if (first_step := self.ages.sweep(idle_rows, self.baseline.rows)) is not None:
                self.table.evict(self.table.step - first_step, None)

    def sizes(self) -> dict[str, int]:
        table = self.table
        own = {"ids": len(table), "waiting_ids": table.waiting, "memory_bytes": table.nbytes}
        return {name: self.ranks.total(size) for name, size in own.items()}

    @contextlib.contextmanager
    def packed(self) -> Iterator[PackedLearner]:
        state = {
            "baseline": self.baseline.to_saved(),
            "ages": self.ages.to_saved(),
            "shards": count_shards(self.table, self.ranks),
            "step": self.table.step,
            "lookups": self.table.lookups,
        }
        lanes = {"lanes": self._lanes, "bias": self._bias, "blend": self._blend}
        groups: dict[str, Iterable[Part]] = {
            DENSE: [self._dense()],
            "lanes": [lanes | {"blend_system": self._blend_system}],
            "hot": self._hot.parts(),
            WEIGHTS: Shard(with_folded(part, self._blend) for part in self.table.parts()),
        }
        yield PackedLearner(state, {WEIGHTS: 1}, groups)

    def restore(self, saved: SavedModel) -> "LinearLearner":
        state, source = saved.state.learner, saved.source
        self.baseline.restore(state["baseline"])
        self.ages = Ages.from_saved(state["ages"])
        (dense,) = source.parts("lanes")
        self._lanes[:], self._bias[:] = dense["lanes"], dense["bias"]
        self._blend[:], self._blend_system[:] = dense["blend"], dense["blend_system"]
        self._hot.restore(source.parts("hot"))
        self.table.step, self.table.lookups = state["step"], state["lookups"]
        names = {name: name for name in ("id", "field", "count", "step", "accumulator", "linear")}
        names["lanes"] = "weight"
        restore_share(source, WEIGHTS, state["shards"], self.table, self.ranks, names)
        return self

    def _dense(self) -> dict[str, Array]:
        scale, offset = self.baseline.scale_and_offset()
        offset += scale * (self._hot.correction(self.table, self._bias) @ self._blend[:LANES])
        return bias_and_scale(self._bias, self._blend, scale, offset)

    def _end_step(self) -> None:
        self.table.end_step(self.ranks)
        self.ages.mark(self.baseline.rows, self.table.step)

    def _cut_at_steps(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        step = self._step_examples
        for batch in batches:
            edges = [0, *range(step - self.baseline.rows % step, len(batch), step), len(batch)]
            yield from (batch.slice(*span) for span in pairwise(edges) if len(batch))

    def _update(
        self, batch: Batch, rows: Array, scaled: Targets, seen: int | None, watch: Watch
    ) -> tuple[Batch, Array]:
        pieces, start, squared = [], 0, self.squared
        for stop, share in sorted(({len(batch): 0.0} | watch.moves).items()):
            own = rows[batch.offsets[start] : batch.offsets[stop]]
            pieces.append(
                self.learn_lanes(batch.slice(start, stop), own, scaled.slice(start, stop))
            )
            if share:
                self._hot.move(watch, share, self.table, self._bias)
            start = stop
        lane_logits = np.concatenate(pieces)
        if seen is None:
            # Lanes that have met a label would be trusted for remembering it, so the blend stays.
            return batch, scaled.outputs(lane_logits @ self._blend[:LANES] + self._blend[LANES])
        logits, work = np.empty(len(batch)), np.empty((TERMS + 1, TERMS + 1))
        examples = lane_logits, scaled.labels, scaled.weights, scaled.bases, seen, squared
        blend(*examples, self._blend_system, self._blend, work, logits)
        return batch, scaled.outputs(logits)

    def learn_lanes(self, batch: Batch, rows: Array, scaled: Targets) -> Array:
        """Each lane's raw logit for each example, from before its label was seen."""
        logits = np.empty((len(batch), LANES), np.float32)
        examples = rows, batch.values, batch.offsets, scaled.labels, scaled.weights, scaled.bases
        settings = self._lanes, np.float32(self.settings.l1), self.squared
        self._learn(self.table.rows, self._bias, *examples, *settings, logits)
        return logits


def best_lane(sample: Batch, schema: Schema) -> tuple[float, float]:
    """The rate and beta that do best in the second half of a pass over `sample`."""
    learner = LinearLearner(Setup(schema, Settings(l1=0.0, entry=None, seed=0)))
    squared = learner.squared
    rows, scaled = (
        learner.table.admit(sample.fields, sample.ids),
        learner.baseline.take_in(sample),
    )
    late = slice(len(sample) // 2, None)
    logits, labels = learner.learn_lanes(sample, rows, scaled)[late], scaled.labels[late, None]
    logits += scaled.bases[late, None]
    losses = (logits - labels) ** 2 if squared else np.logaddexp(0, logits) - logits * labels
    rate, beta = learner._lanes[:, (scaled.weights[late] @ losses).argmin()]
    return float(rate), float(beta)


@functools.cache
def _kernel(with_l1: bool) -> Callable[..., None]:
    absent = ["power", "shrinkage", *([] if with_l1 else ["linear", "l1"])]
    rule = inline_rule(trace(rules.ftrl, absent=absent), "float32")
    return learn_kernel(rule, with_l1)
