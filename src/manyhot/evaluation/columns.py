"""What each column is worth, judged on a random sample of rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.models.losses.loss import Loss

_SAMPLE_ROWS, _SAMPLE_FEATURES = 50_000, 1 << 20
_SCORED_FEATURES = 1 << 27


class Reservoir:
    """A sample in random order. Every row of positive weight has the same chance to be in it."""

    def __init__(self, passes: int) -> None:
        """`passes` is how often it will be scored whole."""
        self._most_features = min(_SAMPLE_FEATURES, _SCORED_FEATURES // passes)
        self._random = np.random.default_rng(0)
        self._keys = np.empty(0)
        self._cutoff = 1.0
        self.batch: Batch | None = None

    def add(self, batch: Batch) -> None:
        keys = self._random.random(len(batch))
        chosen = np.flatnonzero((keys < self._cutoff) & (batch.weights > 0))
        if not len(chosen):
            return
        held = Batch.join([*([] if self.batch is None else [self.batch]), batch.take(chosen)])
        keys = np.concatenate([self._keys, keys[chosen]])
        order = np.argsort(keys)
        fitting = np.searchsorted(
            np.cumsum(np.diff(held.offsets)[order]), self._most_features, "right"
        )
        if (size := min(max(int(fitting), 1), _SAMPLE_ROWS)) < len(order):
            self._cutoff = keys[order[size]]
        self.batch, self._keys = held.take(order[:size]), keys[order[:size]]


class Importance:
    """The rise in loss when each row gets some fields from another. Rows are in random order.

    An `additive` model need score only the fields that move.
    """

    def __init__(
        self, sample: Batch, score: Callable[[Batch], Array], loss: Loss, *, additive: bool
    ) -> None:
        self._sample, self._score, self._loss, self._additive = sample, score, loss, additive
        self._examples, self._outputs = sample.examples, score(sample)

    def of(self, fields: list[int]) -> float:
        sample = self._sample
        moved = np.logical_or.reduce([sample.fields == field for field in fields])
        if self._additive:
            own = self._score(self._arranged(np.flatnonzero(moved), self._examples))
            outputs = self._outputs - own + np.roll(own, 1, 0)
        else:
            examples = (self._examples + moved) % len(sample)
            outputs = self._score(self._arranged(np.lexsort((sample.fields, examples)), examples))
        before, after = (self._loss.value(x, sample.labels) for x in (self._outputs, outputs))
        return float(np.average(after - before, weights=sample.weights))

    def _arranged(self, features: Array, examples: Array) -> Batch:
        sample = self._sample
        sizes = np.bincount(examples[features], minlength=len(sample))
        taken = {name: getattr(sample, name)[features] for name in ("fields", "ids", "values")}
        bases = None if self._additive else sample.bases
        return replace(
            sample, bases=bases, offsets=np.concatenate([[0], np.cumsum(sizes)]), **taken
        )
