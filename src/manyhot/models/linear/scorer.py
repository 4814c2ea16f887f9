"""Predict with a trained linear model."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.cpu.serving import TYPICAL_ID, find_stand_in, score_keys
from manyhot.models.linear.beliefs import BeliefTable
from manyhot.models.linear.common import Common
from manyhot.models.linear.layout import ABSENT
from manyhot.models.stand_ins import StandIns
from manyhot.table.serving import ServingTable

# The most beliefs that are copied at once.
_NUMBERS_AT_ONCE = 1 << 22


class LinearScorer:
    """Over a table of weights. Threads may share it."""

    def __init__(self, dense: Mapping[str, Array], tables: Mapping[str, ServingTable]) -> None:
        self.table = table = tables["table"]
        self._biases = np.array(dense["bias"], np.float64, ndmin=1)
        self._scales = np.array(dense["scale"], np.float64, ndmin=1)
        self._shape = _output_shape(self._biases)
        half = table.rows.dtype == np.float16
        self.stand_ins = StandIns.from_saved(dense, len(self._biases))
        weights = table.rows.view(np.uint16) if half else table.rows
        self._index = table.starts, table.keys, weights, self.stand_ins.vectors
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


class _LiveWeights(NamedTuple):
    """What `Common.weights` makes the weights of, and what stands in for those that are missing."""

    priors: Array
    thresholds: Array
    stand_ins: Array


class LiveScorer:
    """Over the beliefs of a model that may go on learning. It holds until it does."""

    def __init__(self, beliefs: BeliefTable, common: Common) -> None:
        self._beliefs = beliefs
        self._common = common
        self.stand_ins = common.stand_ins
        self._biases = common.biases
        self._shape = _output_shape(self._biases)
        self._weights = _LiveWeights(
            common.priors.precisions, common.thresholds, self.stand_ins.vectors
        )

    def outputs(self, batch: Batch) -> Array:
        if len(batch.ids) * len(self._biases) > _NUMBERS_AT_ONCE and len(batch) > 1:
            halves = batch.slice(0, len(batch) // 2), batch.slice(len(batch) // 2, len(batch))
            return np.concatenate([*map(self.outputs, halves)])
        features, work = (batch.fields, batch.ids, batch.values), np.empty(0, np.int64)
        return batch.with_bases(self.score(len(batch), batch.offsets, features, work))

    def score(
        self, examples: int, offsets: Array, features: tuple[Array, Array, Array], work: Array
    ) -> Array:
        """As `LinearScorer.score`."""
        size = offsets[examples]
        beliefs = self._beliefs.read(features[0][:size], features[1][:size])
        outputs, scales = np.empty((examples, *self._shape)), self._common.units.output_unit
        _score_beliefs(self._weights, offsets, features, beliefs, self._biases, scales, outputs)
        return outputs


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


@kernel
def _score_beliefs(
    weights: _LiveWeights,
    offsets: Array,
    features: tuple[Array, Array, Array],
    beliefs: Array,
    biases: Array,
    scales: Array,
    outputs: Array,
) -> None:
    """`beliefs` has a row for each feature."""
    priors, thresholds, stand_ins = weights
    fields, ids, values = features
    count = len(biases)
    flat_outputs = outputs.reshape(-1)
    for example in range(len(outputs)):
        first = offsets[example]
        for k in range(count):
            total = 0.0
            for i in range(first, offsets[example + 1]):
                if beliefs[i, count] != ABSENT:
                    evidence = beliefs[i, k]
                    evidence -= min(max(evidence, -thresholds[k]), thresholds[k])
                    precision = max(beliefs[i, count + k], np.float32(0))
                    total += evidence / (precision + priors[fields[i], k]) * np.float64(values[i])
                elif values[i] == 1 and fields[i] < len(stand_ins):
                    found = find_stand_in(stand_ins, fields, first, i, ids[i] == TYPICAL_ID)
                    total += stand_ins[found][k]
            flat_outputs[example * count + k] = biases[k] + scales[k] * total


@functools.cache
def _half_values() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
