"""Predict with a trained linear model."""

import functools
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.cpu.serving import score_keys
from manyhot.models.linear.beliefs import BeliefTable
from manyhot.models.linear.common import Common
from manyhot.table.serving import ServingTable

_NUMBERS_AT_ONCE = 1 << 22


class LinearScorer:
    """Over a table of weights. Threads may share it."""

    def __init__(self, dense: Mapping[str, Array], tables: Mapping[str, ServingTable]) -> None:
        self.table = table = tables["table"]
        self._biases = np.array(dense["bias"], np.float64, ndmin=1)
        self._scales = np.array(dense["scale"], np.float64, ndmin=1)
        self._shape = _output_shape(self._biases)
        half = table.rows.dtype == np.float16
        self._index = table.starts, table.keys, table.rows.view(np.uint16) if half else table.rows
        self._halves = _half_values() if half else None

    def outputs(self, batch: Batch) -> Array:
        """For squared loss, the predicted values."""
        features, work = (batch.fields, batch.ids, batch.values), np.empty(len(batch.ids), np.int64)
        return batch.with_bases(self.score(len(batch), batch.offsets, features, work))

    def score(
        self, examples: int, offsets: Array, features: tuple[Array, Array, Array], work: Array
    ) -> Array:
        """`outputs` without the bases, on arrays that may be longer than the examples need."""
        outputs = np.empty((examples, *self._shape))
        score_keys(
            self._index, self._halves, offsets, features, work, self._biases, self._scales, outputs
        )
        return outputs

    def weights(self, fields: Array, ids: Array) -> Array:
        """What each ID adds to the outputs."""
        rows = self.table.find(fields, ids)
        weights = np.zeros((len(ids), len(self._biases)))
        weights[rows >= 0] = self.table.rows[rows[rows >= 0]]
        scaled: Array = weights * self._scales
        return scaled.reshape(len(ids), *self._shape)


class LiveScorer:
    """Over the beliefs of a model that may go on learning."""

    def __init__(self, beliefs: BeliefTable, common: Common) -> None:
        self._beliefs = beliefs
        self._common = common

    def outputs(self, batch: Batch) -> Array:
        common = self._common
        if len(batch.ids) * len(common.outputs) > _NUMBERS_AT_ONCE and len(batch) > 1:
            halves = batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2, len(batch))
            return np.concatenate([*map(self.outputs, halves)])
        found = self._beliefs.read(self._beliefs.table.find(batch.fields, batch.ids))
        evidence, precision = self._beliefs.split(found)
        weights = common.weights(batch.fields, evidence, precision.clip(min=0))
        outputs: Array = common.biases + sum_rows(batch, weights) * common.units.output_unit
        return batch.with_bases(outputs.reshape(len(batch), *_output_shape(common.biases)))

    def deviations(self, batch: Batch) -> Array:
        """The standard deviation of each output, which is the root of the update's V."""
        common = self._common
        found = self._beliefs.read(self._beliefs.table.find(batch.fields, batch.ids))
        spreads = common.spreads(batch, self._beliefs.split(found)[1].clip(min=0))
        variances = common.bias_variances + sum_rows(batch, spreads * batch.values[:, None])
        deviations: Array = np.sqrt(variances) * common.noise
        return deviations.reshape(len(batch), *_output_shape(common.biases))


def _output_shape(biases: Array) -> tuple[int, ...]:
    return biases.shape if len(biases) > 1 else ()


def sum_rows(batch: Batch, weights: Array) -> Array:
    """Each row's sum of values times `weights`, which have a row for each feature."""
    sums = np.zeros((len(batch), weights.shape[1]))
    _sum_rows(batch.offsets, batch.values, weights, sums)
    return sums


@kernel
def _sum_rows(offsets: Array, values: Array, weights: Array, sums: Array) -> None:
    for row in range(len(sums)):
        for k in range(sums.shape[1]):
            total = 0.0
            for i in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                total += weights[i, k] * np.float64(values[i])
            sums[row, k] = total


@functools.cache
def _half_values() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
