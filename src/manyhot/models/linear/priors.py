"""How large each field's weights are expected to be, which the model learns as it goes."""

import copy
import math
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.kernels.compiler.jit import inline, kernel_holding_gil

# The variance that a row's output is first expected to have.
_FIRST_OUTPUT_VARIANCE = 2.0
_RATE = 0.7
_MAX_LOG_CHANGE = 15.0
# Priors take a step after this many rows, or this share of the rows so far.
_LEAST_INTERVAL = 32
_STEPS_PER_DOUBLING = 128
# From this many rows on, a sample of them is enough to steer by.
_SAMPLED_FROM = 1 << 18
_MAX_INTERVAL = 1 << 14
_SAMPLED_ROWS = 1 << 10
_SLIDING_PRECISION = 1.0
# A list slides if a row has this much more of its neighbour's values than of a distant row's.
_LEAST_EXCESS = 0.3
_LEAST_ROWS = 100


class Priors:
    """A variance for each output and field, tuned by Adagrad on the progressive likelihood.

    Its log is the sum of a start, a term of the field's own, and one that all fields share. The
    shared term is the last column of `_logs`.

    Attributes:
        precisions: by field and output.
        gradients: what the rows since the last step have added, as the kernel writes it.
        least_precisions: by field, for those whose likelihood would widen the prior too far.
    """

    def __init__(self, outputs: int, fields: int, row_size: float) -> None:
        """`row_size` is a mean row's sum of squared values."""
        self._start = np.array(_FIRST_OUTPUT_VARIANCE / row_size)
        self._logs = np.zeros((outputs, fields + 1))
        self._squares = np.ones((outputs, fields + 1))
        self.least_precisions = np.zeros(fields)
        self.gradients = np.zeros((outputs, fields))
        self.precisions = np.empty((fields, outputs), np.float32)
        self._refresh()

    def step(self) -> None:
        _climb(self.gradients, self.precisions, self.least_precisions, self._squares, self._logs)
        self._refresh()

    def copy(self) -> "Priors":
        """One that takes no step, and whose gradients are its own."""
        other = copy.copy(self)
        other.gradients = self.gradients.copy()
        other.precisions = self.precisions.copy()
        return other

    def hold_sliding_lists(self, sample: Batch, schema: Schema) -> None:
        self.least_precisions[sliding_lists(sample, schema)] = _SLIDING_PRECISION
        self._refresh()

    def to_saved(self) -> dict[str, Array]:
        return {
            "start": self._start,
            "logs": self._logs,
            "squares": self._squares,
            "slopes": self.gradients,
            "least_precisions": self.least_precisions,
        }

    def restore(self, saved: Mapping[str, Array]) -> None:
        self._start = np.array(saved["start"])
        self._logs[:] = saved["logs"]
        self._squares[:] = saved["squares"]
        self.gradients[:] = saved["slopes"]
        self.least_precisions[:] = saved["least_precisions"]
        self._refresh()

    def _refresh(self) -> None:
        _write_precisions(self._logs, float(self._start), self.least_precisions, self.precisions)


@kernel_holding_gil
def _climb(gradients: Array, precisions: Array, least: Array, squares: Array, logs: Array) -> None:
    """Take a step up the gradients, and clear them."""
    fields = gradients.shape[1]
    for k in range(len(gradients)):
        total = 0.0
        for field in range(fields + 1):
            gradient = total
            if field < fields:
                gradient = gradients[k, field] * precisions[field, k]
                is_held = gradient > 0 and precisions[field, k] <= least[field]
                gradient = gradient if math.isfinite(gradient) and not is_held else 0.0
                total += gradient
                gradients[k, field] = 0
            squares[k, field] += gradient * gradient
            logs[k, field] = _bounded(
                logs[k, field] + _RATE * gradient / math.sqrt(squares[k, field])
            )


@kernel_holding_gil
def _write_precisions(logs: Array, start: float, least: Array, precisions: Array) -> None:
    for k in range(len(logs)):
        for field in range(len(precisions)):
            learned = math.exp(-_bounded(logs[k, field] + logs[k, -1])) / start
            precisions[field, k] = max(learned, least[field])


@inline
def _bounded(log: float) -> float:
    return min(max(log, -_MAX_LOG_CHANGE), _MAX_LOG_CHANGE)


def next_stretch(rows: int) -> tuple[int, bool, bool]:
    """The stretch of rows that follows the first `rows`.

    Returns where it ends, whether its rows add to the gradients, and whether a step follows it.
    """
    doubling = 1 << max(rows.bit_length() - 1, 0)
    interval = min(max(doubling // _STEPS_PER_DOUBLING, _LEAST_INTERVAL), _MAX_INTERVAL)
    end = rows - rows % interval + interval
    if rows >= _SAMPLED_FROM and rows < end - _SAMPLED_ROWS:
        return end - _SAMPLED_ROWS, False, False
    return end, True, True


def sliding_lists(sample: Batch, schema: Schema) -> list[int]:
    """The fields of lists that each row mostly shares with the one before, such as a history.

    Wide weights for them follow the present visitor. That predicts the very next row well, so the
    priors would widen without end, and it predicts later rows badly.
    """
    lists = [field for field, column in enumerate(schema.columns) if column.role == "multi"]
    if not lists or len(sample) < _LEAST_ROWS:
        return []
    examples, found = sample.examples, []
    for field in lists:
        own = sample.fields == field
        features = sample.ids[own], examples[own], len(sample)
        if _shared(*features, 1) - _shared(*features, len(sample) // 2) > _LEAST_EXCESS:
            found.append(field)
    return found


def _shared(ids: Array, examples: Array, rows: int, distance: int) -> float:
    """The share of the IDs that the row at this distance has too."""
    # IDs are hashes, so an ID plus a row's number stands for that pair.
    is_shared = np.isin(ids + (examples + distance) % rows, ids + examples)
    return float(is_shared.sum() / max(len(ids), 1))
