"""The linear model on several ranks, which learns from small batches instead of single examples.

Features go to the ranks that own their IDs. Each rank then has a part of every example's logits,
so a step takes one sum over the ranks, and no weight or gradient travels.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from manyhot import rules
from manyhot.arrays import Array
from manyhot.data.batch import ELSEWHERE, Batch
from manyhot.data.rows import RowStream
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.lanes import LANES, WIDEST
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.losses.baseline import Targets
from manyhot.table.cpu.bags import find_distinct, uneven_bags
from manyhot.table.cpu.pooling import CpuPooling

_FEATURE = np.dtype([("id", "i8"), ("field", "i4"), ("example", "i4"), ("value", "f4")])
_MIN_BATCH, _MAX_BATCH = 16, 4096
_DRAWS_PER_ROW = 1 << 20


class ShardedLearner(LinearLearner):
    """It takes batches as `data.portions.in_common` gives them."""

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        def steps() -> Iterator[Batch]:
            rows = RowStream(map(self._owned, batches))
            while batch := rows.next(_batch_size(self.baseline.rows)):
                # Ranks meet different numbers of IDs, but a checkpoint has one such number.
                self.table.lookups = self.baseline.rows * _DRAWS_PER_ROW % 2**62
                yield batch

        return super().learn(steps(), where)

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        total = 0
        while total < rows:
            total += _batch_size(self.baseline.rows + total * where.is_first)
        return total

    def outputs(self, batch: Batch) -> Array:
        batch = self._owned(batch)
        lanes, _ = self._lane_logits(batch, self.table.find(batch.fields, batch.ids))
        scale, offset = self.baseline.scale_and_offset()
        logits: Array = (lanes @ self._blend[:LANES] + self._blend[LANES]) * scale + offset
        return logits

    def learn_lanes(self, batch: Batch, rows: Array, scaled: Targets) -> Array:
        logits, pooling = self._lane_logits(batch, rows)
        found = logits
        if not self.squared:
            found = 0.5 + 0.5 * np.tanh((logits + scaled.bases[:, None]) / 2)
        errors = (found - scaled.labels[:, None]) * scaled.weights[:, None]
        chosen, grads = pooling.merge(errors)
        touched = self.table.rows[pooling.rows[chosen]]
        sizes = self.ranks.all_reduce(np.abs(batch.values).sum(dtype=np.float64, keepdims=True))
        # Few, large steps mend an overshoot slowly, so rates shrink faster than in one process.
        rate = self._lanes[0] * (WIDEST / max(np.float32(sizes[0] / len(batch)), WIDEST)) ** 2
        self._apply(touched, grads, rate)
        self.table.rows[pooling.rows[chosen]] = touched
        self._apply(self._bias.reshape(1, -1), errors.sum(0), rate)
        return logits

    def _lane_logits(self, batch: Batch, rows: Array) -> tuple[Array, CpuPooling]:
        # This is a lookup whose IDs are row numbers.
        distinct = find_distinct(rows, uneven_bags(batch.offsets, 1, len(rows)), 1)
        matrix = self.table.rows
        pooling = CpuPooling(distinct, distinct.ids, "sum", batch.values, LANES, matrix.dtype, 1)
        return self.ranks.all_reduce(pooling.pool(matrix)) + self._bias[0], pooling

    def _apply(self, rows: Array, grads: Array, rate: Array) -> None:
        weight, accumulator, linear = (
            rows[:, at : at + LANES] for at in range(0, 3 * LANES, LANES)
        )
        beta, l1 = self._lanes[1], self.settings.l1
        rules.ftrl(weight, grads, accumulator, linear if l1 else None, rate, beta, l1, 0)

    def _owned(self, batch: Batch) -> Batch:
        """The same examples, each with those of its features whose IDs this rank owns."""
        here = np.flatnonzero(batch.fields != ELSEWHERE)
        owners = self.ranks.owners(batch.fields[here], batch.ids[here])
        # NumPy sorts narrow integers in linear time.
        order = here[owners.astype(np.min_scalar_type(self.ranks.size)).argsort(kind="stable")]
        features = np.empty(len(order), _FEATURE)
        columns = batch.ids, batch.fields, batch.examples, batch.values
        for name, column in zip(_FEATURE.names or (), columns, strict=True):
            features[name] = column[order]
        sent = np.bincount(owners, minlength=self.ranks.size)
        features = self.ranks.all_to_all(
            features, sent, self.ranks.announce("linear features", sent)
        )
        order = features["example"].argsort(kind="stable")
        offsets = np.append(0, np.bincount(features["example"], minlength=len(batch)).cumsum())
        fields, ids, values = (features[name][order] for name in ("field", "id", "value"))
        return Batch(offsets, fields, ids, values, batch.labels, batch.weights)


def learner_for(setup: Setup) -> LinearLearner:
    return LinearLearner(setup) if setup.ranks.size == 1 else ShardedLearner(setup)


def _batch_size(rows: int) -> int:
    """It grows with the root of the `rows` met, so that a small log still gets many steps."""
    size = min(max(4 * math.isqrt(rows), _MIN_BATCH), _MAX_BATCH)
    return 1 << (size.bit_length() - 1)
