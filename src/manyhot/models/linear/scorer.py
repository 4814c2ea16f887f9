"""Predict with a trained linear model, whose blend folds into one weight per ID."""

import functools
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.cpu.serving import score_keys
from manyhot.models.linear.lanes import LANES, fold_lanes
from manyhot.table.cpu.table import Table
from manyhot.table.serving import ServingTable


class LinearScorer:
    """Over a table of folded weights. Threads may share it."""

    def __init__(self, dense: Mapping[str, Array], tables: Mapping[str, ServingTable]) -> None:
        self.table = table = tables["table"]
        self._bias, self._scale = float(dense["bias"]), float(dense["scale"])
        half = table.rows.dtype == np.float16
        self._index = table.starts, table.keys, table.rows.view(np.uint16) if half else table.rows
        self._halves = _half_values() if half else None

    def outputs(self, batch: Batch) -> Array:
        """For squared loss, the predicted values."""
        features, work = (batch.fields, batch.ids, batch.values), np.empty(len(batch.ids), np.int64)
        return self.score(len(batch), batch.offsets, features, work)

    def score(
        self, examples: int, offsets: Array, features: tuple[Array, Array, Array], work: Array
    ) -> Array:
        """`logits` on bare arrays, which may be longer than the examples need."""
        outputs = np.empty(examples)
        score_keys(
            self._index, self._halves, offsets, features, work, self._bias, self._scale, outputs
        )
        return outputs

    def weights(self, fields: Array, ids: Array) -> Array:
        """What each ID adds to the output."""
        rows, weights = self.table.find(fields, ids), np.zeros(len(ids))
        weights[rows >= 0] = self.table.rows[rows[rows >= 0], 0]
        return weights * self._scale


class LiveScorer:
    """Over the table of a model that may go on learning. It folds only the rows that it needs."""

    def __init__(self, table: Table, blend: Array, dense: Mapping[str, Array]) -> None:
        self.table = table
        self._blend = blend
        self._bias, self._scale = float(dense["bias"]), float(dense["scale"])

    def outputs(self, batch: Batch) -> Array:
        rows = self.table.find(batch.fields, batch.ids)
        known = np.flatnonzero(rows >= 0)
        weights = fold(self.table.rows[rows[known], :LANES], self._blend).astype(np.float64)
        sums = np.bincount(batch.examples[known], weights * batch.values[known], len(batch))
        return self._bias + self._scale * sums


def fold(lanes: Array, blend: Array) -> Array:
    if lanes.shape[1:] != (LANES,) or blend.shape != (LANES + 1,):
        raise ValueError(f"a linear model has {LANES} lanes, not {lanes.shape[1:]}")
    weights = np.empty(len(lanes), np.float32)
    fold_lanes(np.ascontiguousarray(lanes, np.float32), blend.astype(np.float32), weights)
    return weights


def with_folded(part: Mapping[str, Array], blend: Array) -> dict[str, Array]:
    if "weight" not in part:
        return dict(part)
    return {**part, "lanes": part["weight"], "weight": fold(part["weight"], blend)[:, None]}


def bias_and_scale(bias: Array, blend: Array, scale: float, offset: float) -> dict[str, Array]:
    """`scale` and `offset` restore the labels' unit, and undo the thinning of negatives."""
    raw = bias[0].astype(np.float64) @ blend[:LANES] + blend[LANES]
    return {"bias": np.array(float(raw) * scale + offset), "scale": np.array(scale)}


@functools.cache
def _half_values() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
