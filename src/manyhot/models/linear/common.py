"""What a linear model holds besides its IDs: the intercepts, the priors and the labels' unit."""

import copy
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.linear.keys import FoundIds
from manyhot.models.linear.layout import (
    BIAS,
    BIAS_PRECISION,
    ERROR_COUNT,
    ERROR_SUM,
    OUTPUT_COLUMNS,
    TOTAL_PRECISION,
    CommonArrays,
)
from manyhot.models.linear.priors import Priors
from manyhot.models.linear.update import BIAS_MEMORY, BIAS_PRIOR_PRECISION
from manyhot.models.losses.loss import Loss, Units
from manyhot.models.stand_ins import StandIns

# In a mean row's size, a row counts as at most this many times as large as nine in ten are.
_USUAL_SHARE = 0.9
_MOST_OVER_USUAL = 10
# Within these, the priors fit in float32.
_ROW_SIZES = (1e-20, 1e20)


class Common:
    """The part of a model that every row touches, and of which every rank has a copy.

    Attributes:
        outputs: a row for each output, with the columns that `layout` names.
        stand_ins: weights, in `units`.
        least_common: see `CommonArrays`.
        row_features: how many features its first rows had on average.
        crowding: how many of a row's features each correct its error, lately. Unless there are
            this many known rows for each that is outstanding, their corrections could overshoot.
    """

    least_common = 0.0

    def __init__(self, outputs: int, fields: int, l1: float, units: Units, row_size: float) -> None:
        self.units = units
        self.priors = Priors(outputs, fields, row_size)
        self.outputs = np.zeros((outputs, OUTPUT_COLUMNS))
        self.thresholds = np.full(outputs, l1, np.float32)
        self.stand_ins = StandIns.none(outputs)
        self.row_features = float(fields)
        self.crowding = 0.0
        self._l1 = l1
        self._dispersions = np.ones(outputs)
        self._earlier_total = np.zeros(outputs)
        self._is_repeating = False

    @staticmethod
    def for_sample(sample: Batch, loss: Loss, fields: int, l1: float) -> "Common":
        units = loss.units(loss.baseline().absorbed(sample).labels)
        common = Common(loss.output_count, fields, l1, units, _row_size(sample))
        common.row_features = len(sample.ids) / len(sample) if len(sample) else fields
        return common

    def copy(self) -> "Common":
        """One for a piece to change while others are learned."""
        other = copy.copy(self)
        other.outputs = self.outputs.copy()
        other.thresholds = self.thresholds.copy()
        other.priors = self.priors.copy()
        return other

    def totals(self) -> Array:
        """All that rows add to, as one array."""
        return np.append(self.outputs, self.priors.gradients)

    def count_known(self, keys: FoundIds, beliefs: Array) -> float:
        """Count these features, each by how far rows rather than its prior decide its weight."""
        return _count_known(keys.fields, keys.repeats, beliefs, self.priors.precisions)

    def add(self, changes: Array, known_features: float, rows: int, rows_before: int) -> None:
        """Take in what some rows have added to a copy's `totals`, and their `count_known`."""
        to_outputs = changes[: self.outputs.size].reshape(self.outputs.shape)
        # Rows that teach more than earlier ones did move each weight further. Rows that teach less
        # have a wider variance, as when a log repeats, and the priors are then on the move.
        earlier = self.outputs[:, TOTAL_PRECISION].sum() / max(rows_before, 1)
        lately = to_outputs[:, TOTAL_PRECISION].sum() / rows
        if min(earlier, lately) > 0:
            self.crowding = float(known_features / rows * max(lately / earlier, earlier / lately))
        self.outputs += to_outputs
        self.priors.gradients += changes[self.outputs.size :].reshape(self.priors.gradients.shape)

    @property
    def shared(self) -> CommonArrays:
        priors = self.priors
        return CommonArrays(
            self.outputs, priors.precisions, priors.gradients, self.thresholds, self.least_common
        )

    @property
    def biases(self) -> Array:
        return self.units.outputs(self.outputs[:, BIAS])

    @property
    def noise(self) -> Array:
        """The deviation that a variance of 1 in the beliefs stands for, in the outputs' unit."""
        deviations: Array = np.sqrt(self._dispersions) * self.units.output_unit
        return deviations

    @property
    def dispersion(self) -> float:
        """The variance of the noise, over that which the loss's curvature stands for."""
        return float(self._dispersions.mean())

    def weights(self, fields: Array, evidence: Array, precision: Array) -> Array:
        """The means of some IDs' weights, in `units`. Each array has a column for each output."""
        if self._l1:
            evidence = evidence - np.clip(evidence, -self.thresholds, self.thresholds)
        weights: Array = evidence / (precision + self.priors.precisions.take(fields, 0))
        return weights

    @property
    def bias_variances(self) -> Array:
        variances: Array = 1 / (self.outputs[:, BIAS_PRECISION] + BIAS_PRIOR_PRECISION)
        return variances

    def spreads(self, batch: Batch, precision: Array) -> Array:
        """The variances of the features' weights, less the part that repeats the intercept."""
        totals = np.maximum(self.outputs[:, TOTAL_PRECISION], np.finfo(np.float32).tiny)
        commonness = np.minimum(precision / totals, 1) * (batch.values == 1)[:, None]
        spreads: Array = (1 - commonness) / (
            precision + self.priors.precisions.take(batch.fields, 0)
        )
        return spreads

    def step(self) -> None:
        """Let the priors and the estimate of the noise follow the rows since the last step."""
        self.priors.step()
        sums, counts = self.outputs[:, ERROR_SUM], self.outputs[:, ERROR_COUNT]
        np.divide(sums, counts, out=self._dispersions, where=sums > 0)
        self._refresh_thresholds()

    def shift(self, change: Array | float) -> None:
        self.outputs[:, BIAS] += change / self.units.output_unit

    def set_repeating(self, is_repeating: bool) -> None:
        """Repeated rows make the intercepts firm. New rows must be able to move them again."""
        if self._is_repeating and not is_repeating:
            remembered = self.outputs[:, TOTAL_PRECISION] / BIAS_MEMORY
            self.outputs[:, BIAS_PRECISION] = np.minimum(
                self.outputs[:, BIAS_PRECISION], remembered
            )
        self._is_repeating = is_repeating

    def keep_earlier(self) -> None:
        self._earlier_total = self.outputs[:, TOTAL_PRECISION].copy()

    def discount(self, share: float) -> None:
        added = self.outputs[:, TOTAL_PRECISION] - self._earlier_total
        self.outputs[:, TOTAL_PRECISION] = self._earlier_total + share * added

    def for_scoring(self, scale: Array) -> dict[str, Array]:
        """A saved model's dense part. Its weights are in units of `scale`."""
        return {
            "bias": self.biases,
            "scale": scale,
            "noise": self.noise,
            "bias_precision": self.outputs[:, BIAS_PRECISION].copy(),
            "total_precision": self.outputs[:, TOTAL_PRECISION].copy(),
            "prior_precisions": self.priors.precisions.T.copy(),
            **self.stand_ins.scaled(self.units.output_unit / np.where(scale, scale, 1)).to_saved(),
        }

    def to_saved(self) -> dict[str, Array]:
        return {
            "outputs": self.outputs,
            "dispersions": self._dispersions,
            "earlier_total": self._earlier_total,
            "is_repeating": np.array(self._is_repeating),
            "row_features": np.array(self.row_features),
            "crowding": np.array(self.crowding),
            **self.units.to_saved(),
            **self.priors.to_saved(),
            **self.stand_ins.to_saved(),
        }

    @staticmethod
    def from_saved(saved: Mapping[str, Array], l1: float) -> "Common":
        outputs, fields = saved["slopes"].shape
        common = Common(outputs, fields, l1, Units.from_saved(saved), 1.0)
        common.priors.restore(saved)
        common.stand_ins = StandIns.from_saved(saved, outputs)
        common.outputs[:] = saved["outputs"]
        common._dispersions[:] = saved["dispersions"]
        common._earlier_total[:] = saved["earlier_total"]
        common._is_repeating = bool(saved["is_repeating"])
        # Format version 3 was the first to save these.
        common.row_features = float(saved.get("row_features", fields))
        common.crowding = float(saved.get("crowding", 0))
        common._refresh_thresholds()
        return common

    def _refresh_thresholds(self) -> None:
        limit = np.finfo(np.float32).max
        self.thresholds[:] = np.minimum(self._l1 * np.sqrt(self._dispersions), limit)


@kernel
def _count_known(fields: Array, repeats: Array, beliefs: Array, priors: Array) -> float:
    outputs, total = priors.shape[1], 0.0
    for i in range(len(fields)):
        for k in range(np.uint64(outputs)):
            precision = max(beliefs[i, np.uint64(outputs) + k], np.float32(0))
            total += (
                np.float32(repeats[i]) * precision / (precision + priors[np.uint64(fields[i]), k])
            )
    return float(total / outputs)


def _row_size(sample: Batch) -> float:
    """A mean row's sum of squared values."""
    sizes = np.bincount(sample.examples, np.square(sample.values, dtype=np.float64))
    sizes = sizes[sizes > 0]
    if not len(sizes):
        return 1.0
    limit = np.quantile(sizes, _USUAL_SHARE, method="lower") * _MOST_OVER_USUAL
    return float(np.clip(np.minimum(sizes, limit).mean(), *_ROW_SIZES))
