"""Logistic or least-squares regression by FTRL-proximal, with no rate to tune.

The best rate differs twentyfold between logs, and shows only late in the pass. So eight lanes
with different rates learn side by side in each row, where they cost one vector operation and
one cache line, and a blend of them makes the prediction.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from manyhot import rules
from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.shards import count_shards, restore_share
from manyhot.checkpoint.store import Checkpoint, Shard
from manyhot.data.batch import Batch
from manyhot.fusion.numba_printer import inline_rule
from manyhot.fusion.trace import trace
from manyhot.models.ages import Ages
from manyhot.models.linear.blend import PRIOR, TERMS, blend
from manyhot.models.linear.hot_ids import HotIds, Watch
from manyhot.models.linear.lanes import LANES, learn_kernel
from manyhot.models.linear.scorer import LiveScorer, fold
from manyhot.models.settings import Settings
from manyhot.models.targets import Scaled, Targets
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.cpu.table import Table

# With a small beta an ID's first step is a full one; with a large one, rare IDs stay near zero.
RATES = np.concatenate([np.geomspace(0.02, 1, LANES // 2), np.geomspace(0.05, 2, LANES // 2)])
BETAS = np.repeat([0.05, 2], LANES // 2)
# Squared loss on labels of unit variance curves about four times as much as logistic loss.
SQUARED_LANES = np.array([[0.35], [2]])
# IDs age, and `max_rows` is enforced, once in this many examples.
STEP_EXAMPLES = 16384
_BATCHES_AHEAD = 3


class Learner:
    """The result depends on the examples and their order, never on how they are batched."""

    def __init__(
        self, settings: Settings, *, squared: bool = False, ranks: Ranks = SINGLE_PROCESS
    ) -> None:
        self.settings, self.ranks = settings, ranks
        self.targets, self.ages = Targets(squared), Ages()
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

    def learn(
        self,
        batches: Iterable[Batch],
        *,
        fresh: bool = True,
        overlap: bool = False,
        span: tuple[int, int] | None = None,
    ) -> Iterator[tuple[Batch, Array]]:
        """Yields the examples again, each with its logit from before its label was seen.

        Weights are above 0. Examples that are not `fresh` have been learned before, and are not
        counted again. With `overlap`, IDs are looked up while a second thread learns. The
        lanes keep their rates whatever the `span`.
        """
        table = self.table
        running: deque[Future[tuple[Batch, Array]]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for batch in self._hot.cut(self._cut_at_steps(batches) if fresh else batches):
                if fresh and table.next_row + len(batch.ids) > len(table.rows):
                    wait(running)  # Growth moves the rows.
                    table.reserve_rows((table.next_row + len(batch.ids)) * 5 // 4)
                rows = (table.admit if fresh else table.find)(batch.fields, batch.ids)
                seen = self.targets.rows if fresh else None
                watch = self._hot.watch(batch, table)
                work = batch, rows, self.targets.scaled(batch, fresh=fresh), seen, watch
                if overlap:
                    running.append(pool.submit(self._update, *work))
                else:
                    yield self._update(*work)
                if self._hot.is_time_to_choose:
                    wait(running)
                    self._hot.choose(table, self._bias)
                if fresh and self.targets.rows % self._step_examples == 0:
                    if table.max_rows and max(len(table), table.waiting) > table.max_rows:
                        wait(running)  # So does eviction.
                    self._end_step()
                if len(running) > _BATCHES_AHEAD:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def whole_steps(self, rows: int, *, fresh: bool) -> int:
        """Learning can pause after any example."""
        return rows

    def logits(self, batch: Batch) -> Array:
        return self.scorer().logits(batch)

    def scorer(self) -> LiveScorer:
        return LiveScorer(self.table, self._dense())

    def finish(self) -> None:
        """Bring the table within its bounds, at the end of a log."""
        self.table.enforce_max_rows(self.ranks)
        if idle_rows := self.settings.forget_after:
            self._end_step()
            if (first_step := self.ages.sweep(idle_rows, self.targets.rows)) is not None:
                self.table.evict(self.table.step - first_step, None)

    def sizes(self) -> dict[str, int]:
        table = self.table
        own = {"ids": len(table), "waiting_ids": table.waiting, "memory_bytes": table.nbytes}
        return {name: self.ranks.total(size) for name, size in own.items()}

    def nonzero_weights(self, part: Part) -> int:
        """In a part of the table, whose lanes come to one weight per ID."""
        return int(np.count_nonzero(fold(part["weight"], self._blend)))

    @contextlib.contextmanager
    def packed(self) -> Iterator[tuple[dict[str, Any], Mapping[str, Iterable[Part]]]]:
        """The state and the groups of a checkpoint."""
        shards = count_shards(self.table, self.ranks)
        state = {
            "settings": vars(self.settings),
            "targets": asdict(self.targets),
            "ages": asdict(self.ages),
            "ids": sum(rows for rows, _ in shards),
            "waiting_ids": sum(waiting for _, waiting in shards),
            "shards": shards,
            "step": self.table.step,
            "lookups": self.table.lookups,
        }
        yield (
            state,
            {
                "dense": [self._dense()],
                "hot": self._hot.parts(),
                "table": Shard(self.table.parts()),
            },
        )

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, settings: Settings, ranks: Ranks = SINGLE_PROCESS
    ) -> "Learner":
        learner, state = cls(settings, ranks=ranks), checkpoint.state["learner"]
        learner.targets, learner.ages = Targets(**state["targets"]), Ages.load(state["ages"])
        (dense,) = checkpoint.parts("dense")
        learner._lanes[:], learner._bias[:] = dense["lanes"], dense["bias"]
        learner._blend[:], learner._blend_system[:] = dense["blend"], dense["blend_system"]
        learner._hot.restore(checkpoint.parts("hot"))
        learner.table.step, learner.table.lookups = state["step"], state["lookups"]
        restore_share(checkpoint, "table", state["shards"], learner.table, ranks)
        return learner

    def _dense(self) -> dict[str, Array]:
        scale, offset = self.targets.output()
        offset += scale * (self._hot.correction(self.table, self._bias) @ self._blend[:LANES])
        output = {"scale": np.array(scale), "offset": np.array(offset)}
        lanes = {"lanes": self._lanes, "bias": self._bias, "blend": self._blend}
        return lanes | output | {"blend_system": self._blend_system}

    def _end_step(self) -> None:
        self.table.end_step(self.ranks)
        self.ages.mark(self.targets.rows, self.table.step)

    def _cut_at_steps(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        step = self._step_examples
        for batch in batches:
            edges = [0, *range(step - self.targets.rows % step, len(batch), step), len(batch)]
            yield from (batch.slice(*span) for span in pairwise(edges) if len(batch))

    def _update(
        self, batch: Batch, rows: Array, scaled: Scaled, seen: int | None, watch: Watch
    ) -> tuple[Batch, Array]:
        pieces, start, squared = [], 0, self.targets.squared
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
            return batch, scaled.predictions(lane_logits @ self._blend[:LANES] + self._blend[LANES])
        logits, work = np.empty(len(batch)), np.empty((TERMS + 1, TERMS + 1))
        examples = lane_logits, scaled.labels, scaled.weights, scaled.bases, seen, squared
        blend(*examples, self._blend_system, self._blend, work, logits)
        return batch, scaled.predictions(logits)

    def learn_lanes(self, batch: Batch, rows: Array, scaled: Scaled) -> Array:
        """Each lane's raw logit for each example, from before its label was seen."""
        logits = np.empty((len(batch), LANES), np.float32)
        examples = rows, batch.values, batch.offsets, scaled.labels, scaled.weights, scaled.bases
        settings = self._lanes, np.float32(self.settings.l1), self.targets.squared
        self._learn(self.table.rows, self._bias, *examples, *settings, logits)
        return logits


def best_lane(sample: Batch, *, squared: bool) -> tuple[float, float]:
    """The rate and beta that do best in the second half of a pass over `sample`."""
    learner = Learner(Settings(), squared=squared)
    rows, scaled = (
        learner.table.admit(sample.fields, sample.ids),
        learner.targets.scaled(sample, fresh=True),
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
