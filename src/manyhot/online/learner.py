"""Logistic regression by FTRL-proximal, with no rate to tune.

The best rate differs twentyfold between logs, and shows only late in the pass. So eight lanes
with different rates learn side by side in each row, where they cost one vector operation and
one cache line, and a blend of them makes the prediction.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from manyhot import rules
from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import Checkpoint
from manyhot.data.batch import Batch
from manyhot.errors import InputError
from manyhot.fusion.numba_printer import inline_rule
from manyhot.fusion.trace import trace
from manyhot.kernels.cpu.blend import PRIOR, TERMS, blend
from manyhot.kernels.cpu.linear import LANES, learn_kernel
from manyhot.online.scorer import fold
from manyhot.table.entry import Entry
from manyhot.table.table import Table

# With a small beta an ID's first step is a full one; with a large one, rare IDs stay near zero.
RATES = np.concatenate([np.geomspace(0.02, 1, LANES // 2), np.geomspace(0.05, 2, LANES // 2)])
BETAS = np.repeat([0.05, 2], LANES // 2)
# IDs age, and `max_rows` is enforced, once in this many examples.
STEP_EXAMPLES = 16384
_BATCHES_AHEAD = 3


@dataclass(frozen=True)
class Settings:
    l1: float = 0.0
    entry: str | None = None
    max_rows: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.l1 <= 1e30:
            raise InputError(f"--l1 must be a finite number of at least 0, not {self.l1}")
        if self.max_rows is not None and self.max_rows < 1:
            raise InputError(f"--max-rows must be at least 1, not {self.max_rows}")
        try:
            self.entry_rule()
        except ValueError as error:
            raise InputError(f"--entry {error}") from None

    def entry_rule(self) -> Entry | None:
        return None if self.entry in (None, "none") else Entry.parse(str(self.entry))


class Learner:
    """The result depends on the examples and their order, never on how they are batched."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        with_l1 = settings.l1 > 0
        columns = ["weight", "accumulator", "linear"][: 2 + with_l1]
        self.table = Table(
            dict.fromkeys(columns, LANES),
            entry=settings.entry_rule(),
            max_rows=settings.max_rows,
            seed=settings.seed,
        )
        self.examples = 0
        self.positives = 0
        self._total_weight = 0.0
        self._lanes = np.array([RATES, BETAS], np.float32)
        self._bias = np.zeros((3, LANES), np.float32)
        self._blend = PRIOR.copy()
        self._blend_system = np.zeros((TERMS, TERMS + 1))
        absent = ["power", "shrinkage", *([] if with_l1 else ["linear", "l1"])]
        self._learn = learn_kernel(
            inline_rule(trace(rules.ftrl, absent=absent), "float32"), with_l1
        )

    def learn(
        self, batches: Iterable[Batch], *, overlap: bool = False
    ) -> Iterator[tuple[Batch, Array]]:
        """Yields the examples again, each with its logit from before its label was seen.

        Weights are above 0. With `overlap`, IDs are looked up while a second thread learns.
        """
        table = self.table
        running: deque[Future[tuple[Batch, Array]]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for batch in self._cut_at_steps(batches):
                if table.next_row + len(batch.ids) > len(table.rows):
                    wait(running)  # Growth moves the rows.
                    table.reserve_rows((table.next_row + len(batch.ids)) * 5 // 4)
                rows = table.admit(batch.fields, batch.ids)
                work = batch, rows, self._relative_weights(batch), self.examples
                self.examples += len(batch)
                self.positives += int(np.count_nonzero(batch.labels))
                if overlap:
                    running.append(pool.submit(self._update, *work))
                else:
                    yield self._update(*work)
                if self.examples % STEP_EXAMPLES == 0:
                    if table.max_rows and max(len(table), table.waiting) > table.max_rows:
                        wait(running)  # So does eviction.
                    table.end_step()
                if len(running) > _BATCHES_AHEAD:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _cut_at_steps(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            first_step = STEP_EXAMPLES - self.examples % STEP_EXAMPLES
            edges = [0, *range(first_step, len(batch), STEP_EXAMPLES), len(batch)]
            yield from (batch.slice(*span) for span in pairwise(edges) if len(batch))

    def _relative_weights(self, batch: Batch) -> Array:
        """Weights count against their running mean, so that their unit cannot matter."""
        totals = np.cumsum(np.concatenate([[self._total_weight], batch.weights]))[1:]
        self._total_weight = float(totals[-1])
        counts = np.arange(self.examples + 1, self.examples + len(batch) + 1)
        weights: Array = (batch.weights / totals * counts).astype(np.float32)
        return weights

    def _update(self, batch: Batch, rows: Array, weights: Array, seen: int) -> tuple[Batch, Array]:
        lane_logits, logits = np.empty((len(batch), LANES), np.float32), np.empty(len(batch))
        examples = rows, batch.values, batch.offsets, batch.labels, weights
        l1 = np.float32(self.settings.l1)
        self._learn(self.table.rows, self._bias, *examples, self._lanes, l1, lane_logits)
        work = np.empty((TERMS + 1, TERMS + 1))
        blend(
            lane_logits, batch.labels, weights, seen, self._blend_system, self._blend, work, logits
        )
        return batch, logits

    def fold(self, part: Part) -> Array:
        """The one weight per ID that a part of the table comes to."""
        return fold(part["weight"], self._blend)

    def state(self) -> dict[str, Any]:
        return {
            "settings": vars(self.settings),
            "examples": self.examples,
            "positives": self.positives,
            "total_weight": self._total_weight,
            "ids": len(self.table),
            "waiting_ids": self.table.waiting,
            "step": self.table.step,
            "lookups": self.table.lookups,
        }

    def groups(self) -> Mapping[str, Iterable[Part]]:
        dense = {
            "lanes": self._lanes,
            "bias": self._bias,
            "blend": self._blend,
            "blend_system": self._blend_system,
        }
        return {"dense": [dense], "table": self.table.parts()}

    @staticmethod
    def load(checkpoint: Checkpoint, settings: Settings) -> "Learner":
        learner, state = Learner(settings), checkpoint.state["learner"]
        learner.examples, learner.positives = state["examples"], state["positives"]
        learner._total_weight = state["total_weight"]
        (dense,) = checkpoint.parts("dense")
        learner._lanes[:], learner._bias[:] = dense["lanes"], dense["bias"]
        learner._blend[:], learner._blend_system[:] = dense["blend"], dense["blend_system"]
        learner.table.step, learner.table.lookups = state["step"], state["lookups"]
        learner.table.reserve(state["ids"], state["waiting_ids"])
        for part in checkpoint.parts("table"):
            learner.table.restore(part)
        return learner
