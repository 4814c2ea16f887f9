"""Keep the last few hundred labels from setting a linear model's overall rate.

The bias and the commonest IDs step after nearly every example, so together they wander by a few
per cent of the rate. Each therefore also has an average over recent examples, and the offset
makes up the difference for a typical example. Learning itself is untouched.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.data.batch import Batch
from manyhot.data.kernels.examples import cross_ids
from manyhot.models.linear.lanes import LANES
from manyhot.table.cpu.table import Table

_SAMPLE_ROWS, _LEAST_COUNT, _MAX_IDS = 512, 8, 1024
# IDs are chosen anew whenever the examples have doubled, and at least this often.
_MAX_TERM = 1 << 19
_MAX_MEMORY = 1 << 18
_MIN_INTERVAL, _MAX_INTERVAL = 128, 16384
_NO_FEATURES = np.empty(0, "i4"), np.empty(0, "i8"), np.empty(0, "f4")


@dataclass(frozen=True)
class Watch:
    """After how many of a batch's examples the averages move, and by which share of the way."""

    moves: dict[int, float]
    rows: Array


class HotIds:
    """Row 0 of `_means` is that of the bias. `_shares` is each ID's mean value in an example."""

    def __init__(self, *, active: bool) -> None:
        self._active, self._seen = active, 0
        self._fields, self._ids, self._shares = _NO_FEATURES
        self._means = np.zeros((1, LANES), np.float32)
        self._sample = [_NO_FEATURES]

    def cut(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """So that no batch passes the moment at which IDs are chosen."""
        for batch in batches:
            while self._active and len(batch) > (left := self._next_choice() - self._seen):
                yield batch.slice(0, left)
                batch = batch.slice(left, len(batch))
            if len(batch):
                yield batch

    def watch(self, batch: Batch, table: Table) -> Watch:
        """Count the examples that are about to be learned."""
        if not self._active:
            return Watch({}, self._ids)
        first, moves = self._seen, dict[int, float]()
        if (unsampled := self._next_choice() - _SAMPLE_ROWS - first) < len(batch):
            end = batch.slice(max(unsampled, 0), len(batch))
            self._sample.append((end.fields.copy(), end.ids.copy(), end.values.copy()))
        self._seen, at = first + len(batch), first
        while True:
            interval = min(max((1 << at.bit_length()) // 128, _MIN_INTERVAL), _MAX_INTERVAL)
            if (at := at + interval - at % interval) > self._seen:
                return Watch(moves, table.find(self._fields, self._ids))
            moves[at - first] = min(interval / min(at / 8, _MAX_MEMORY), 1.0)

    def move(self, watch: Watch, share: float, table: Table, bias: Array) -> None:
        self._means += share * (_weights(table, bias, watch.rows) - self._means)

    @property
    def is_time_to_choose(self) -> bool:
        return self._active and self._next_choice(self._seen - 1) == self._seen

    def choose(self, table: Table, bias: Array) -> None:
        """Take the commonest IDs of the last examples. Those that stay keep their averages."""
        fields, ids, values = map(np.concatenate, zip(*self._sample, strict=True))
        keys, places, inverse, counts = np.unique(
            _keys(fields, ids), return_index=True, return_inverse=True, return_counts=True
        )
        hot = np.argsort(-counts, kind="stable")[:_MAX_IDS]
        hot = hot[counts[hot] >= _LEAST_COUNT]
        _, new, old = np.intersect1d(keys[hot], _keys(self._fields, self._ids), return_indices=True)
        self._fields, self._ids = fields[places[hot]], ids[places[hot]]
        self._shares = (np.bincount(inverse, values)[hot] / _SAMPLE_ROWS).astype(np.float32)
        means = _weights(table, bias, table.find(self._fields, self._ids))
        means[0], means[new + 1] = self._means[0], self._means[old + 1]
        self._means, self._sample = means, [_NO_FEATURES]

    def correction(self, table: Table, bias: Array) -> Array:
        """For each lane, a typical example's average logit less its present one."""
        if self._seen < 2 * _SAMPLE_ROWS:
            return np.zeros(LANES)
        rows = table.find(self._fields, self._ids)
        shares = np.append(1.0, self._shares * (rows >= 0))
        correction: Array = (shares[:, None] * (self._means - _weights(table, bias, rows))).sum(0)
        return correction

    def parts(self) -> list[Part]:
        fields, ids, values = map(np.concatenate, zip(*self._sample, strict=True))
        hot = {"fields": self._fields, "ids": self._ids, "values": self._shares}
        sample = {"fields": fields, "ids": ids, "values": values}
        return [hot | {"means": self._means, "seen": np.array(self._seen)}, sample]

    def restore(self, parts: Iterable[Part]) -> None:
        if not self._active:
            return
        hot, sample = parts
        self._seen, self._means = int(hot["seen"]), hot["means"].copy()
        self._fields, self._ids, self._shares = hot["fields"], hot["ids"], hot["values"]
        self._sample = [(sample["fields"], sample["ids"], sample["values"])]

    def _next_choice(self, seen: int | None = None) -> int:
        seen = self._seen if seen is None else seen
        return min(max(1 << seen.bit_length(), _SAMPLE_ROWS), seen + _MAX_TERM - seen % _MAX_TERM)


def _keys(fields: Array, ids: Array) -> Array:
    keys = np.empty_like(ids)
    cross_ids(fields.astype(np.int64), ids, keys)
    return keys


def _weights(table: Table, bias: Array, rows: Array) -> Array:
    weights = np.concatenate([bias[:1], table.rows.take(rows, 0, mode="clip")[:, :LANES]])
    weights[1:][rows < 0] = 0
    return weights
