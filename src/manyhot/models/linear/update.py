"""The update of Gaussian weights by one row after another. docs/linear.md has the formulas.

A row of `beliefs` has an ID's evidence for each output, and then its precision for each. Any
further columns are left alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import read
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import (
    absolute,
    lane_numbers,
    lane_sum,
    load,
    splat,
    store,
    where,
)

LANES = 16
# The precision that marks an ID with no row. It adds nothing and learns nothing.
ABSENT = -1.0

# The columns of `Shared.outputs`: the intercept and its precision, the precision that a feature
# of every row would have, and the sums of the squared errors and of what they should be.
BIAS, BIAS_PRECISION, TOTAL_PRECISION, ERROR_SUM, ERROR_COUNT = range(5)
OUTPUT_COLUMNS = 5
# The rows of `Scratch.outputs`.
_MEAN, _VARIANCE, _SOLUTION, _SLOPE, _CURVATURE = range(5)
# The rows of `Scratch.features[k]`.
_VALUE, _WEIGHT, _SPREAD, _COMMONNESS = range(4)
# The rows of `Scratch.changes`.
_EVIDENCE, _PRECISION, _PRIOR_SLOPE = range(3)

BIAS_PRIOR_PRECISION = 0.25
# The intercept remembers about one in this many of the rows so far, and no more than it takes
# to know a rate to 1%.
BIAS_MEMORY = 6
_FORGETTING_DELAY = 200
_MAX_BIAS_PRECISION = 1e4

_MAX_NEWTON_STEPS = 60
# After a step this short, the error left is of the order of its square.
_SHORT_STEP = 0.2
# These keep every number finite in float32, whatever the values, weights and labels.
_MAX_VARIANCE = 1e12
_MAX_PRECISION_GAIN = np.float32(1e9)
_LEAST_DIVISOR = np.float32(1e-6)
_UNSEEN_PRECISION = np.float32(1e-3)
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


class Examples(NamedTuple):
    """Rows as the kernel takes them. `places` index `beliefs`; `bases` add to the outputs."""

    offsets: Array
    fields: Array
    places: Array
    values: Array
    labels: Array
    weights: Array
    bases: Array


class Shared(NamedTuple):
    """What a model has besides its IDs. Each array has a row for each output.

    Attributes:
        prior_precisions, prior_slopes: by field. The kernel adds to the slopes.
        thresholds: the evidence up to which a weight stays zero.
        least_common: the share of the rows from which a feature is taken to repeat the intercept.
    """

    outputs: Array
    prior_precisions: Array
    prior_slopes: Array
    thresholds: Array
    least_common: float = 0.0


class Scratch(NamedTuple):
    outputs: Array
    features: Array
    changes: Array

    @staticmethod
    def for_rows(outputs: int, widest: int) -> "Scratch":
        room = widest + LANES
        return Scratch(
            np.empty((5, outputs)),
            np.empty((outputs, 4, room), np.float32),
            np.empty((3, room), np.float32),
        )


@functools.cache
def update_kernel(
    derivatives: Callable[..., None], longest_step: float, has_dispersion: bool
) -> Callable[..., None]:
    """The kernel for one loss. `Loss` explains the arguments."""

    @kernel
    def learn_rows(
        start: int,
        stop: int,
        examples: Examples,
        beliefs: Array,
        shared: Shared,
        ages: Array,
        tunes_priors: bool,
        scratch: Scratch,
        outputs: Array,
    ) -> None:
        """Write each row's outputs, and only then learn it. `ages` count the rows before each."""
        work = scratch.outputs
        count = outputs.shape[1]
        for row in range(start, stop):
            is_finite = True
            for k in range(count):
                mean, variance = _predict(examples, row, k, beliefs, shared, scratch.features[k])
                outputs[row, k] = mean
                work[_MEAN, k] = work[_SOLUTION, k] = mean + examples.bases[row]
                work[_VARIANCE, k] = variance
                is_finite &= variance < _MAX_VARIANCE
            if not is_finite:
                continue

            weight = np.float64(examples.weights[row])
            for attempt in range(_MAX_NEWTON_STEPS):
                derivatives(work[_SOLUTION], examples.labels[row], work[_SLOPE], work[_CURVATURE])
                if has_dispersion and attempt == 0:
                    _note_errors(work, weight, shared.outputs)
                if _newton_step(work, weight, longest_step) < _SHORT_STEP * longest_step:
                    break

            for k in range(count):
                curvature = weight * work[_CURVATURE, k]
                if curvature == 0:
                    continue  # The row has no label for this output.
                pull = (work[_SOLUTION, k] - work[_MEAN, k]) / work[_VARIANCE, k]
                gain = curvature / (1 + work[_VARIANCE, k] * curvature)
                own = shared.outputs[k]
                dispersion = own[ERROR_SUM] / own[ERROR_COUNT] if has_dispersion else 1.0
                lent = _change_features(examples, row, k, pull, gain, beliefs, scratch)
                _change_bias(own, pull, gain, lent, ages[row])
                if tunes_priors and dispersion > 0:
                    _add_prior_slopes(examples, row, k, pull, gain, dispersion, shared, scratch)

    return learn_rows


@inline
def _in_row(at: int, last: int) -> Any:
    return lane_numbers(splat(np.int32(0), LANES)) < np.int32(last - at)


@inline
def _predict(
    examples: Examples, row: int, k: int, beliefs: Array, shared: Shared, kept: Array
) -> tuple[float, float]:
    """The mean and the variance of one output. What the update needs again goes to `kept`."""
    first, last = examples.offsets[row], examples.offsets[row + 1]
    own = shared.outputs[k]
    room = kept.shape[1]
    threshold = shared.thresholds[k]
    per_total = _ONE / (np.float32(own[TOTAL_PRECISION]) + _UNSEEN_PRECISION)
    # One by one, since a gather takes some processors four times as long.
    evidence_at, precision_at = np.uint64(k), np.uint64(k + len(shared.outputs))
    priors = shared.prior_precisions[k]
    for i in range(np.uint64(last - first)):
        feature = np.uint64(first) + i
        place = np.uint64(examples.places[feature])
        kept[_WEIGHT, i] = beliefs[place, evidence_at]
        kept[_COMMONNESS, i] = beliefs[place, precision_at]
        kept[_SPREAD, i] = priors[np.uint64(examples.fields[feature])]
    means = variances = splat(_ZERO, LANES)
    for at in range(first, last, LANES):
        mask = _in_row(at, last)
        evidence = load(kept, _WEIGHT * room + at - first, LANES)
        precision = load(kept, _COMMONNESS * room + at - first, LANES)
        prior = load(kept, _SPREAD * room + at - first, LANES)
        counts = mask & (precision >= _ZERO)
        value = where(counts, read(examples.values, at, last - at, splat(_ZERO, LANES)), _ZERO)
        spread = where(counts, _ONE / (precision + prior), _ZERO)
        shrunk = evidence - where(evidence > _ZERO, threshold, -threshold)
        weight = where(counts & (absolute(evidence) > threshold), shrunk, _ZERO) * spread
        # The share of the rows that have this feature. That much of it repeats the intercept.
        share = (precision + _UNSEEN_PRECISION) * per_total
        is_common = (value == _ONE) & (share >= np.float32(shared.least_common))
        commonness = where(is_common, where(share < _ONE, share, _ONE), _ZERO)
        means += value * weight
        variances += value * value * spread * (_ONE - commonness)
        store(kept, _VALUE * room + at - first, value)
        store(kept, _WEIGHT * room + at - first, weight)
        store(kept, _SPREAD * room + at - first, spread)
        store(kept, _COMMONNESS * room + at - first, commonness)
    return own[BIAS] + lane_sum(means), _bias_variance(own) + lane_sum(variances)


@inline
def _bias_variance(own: Array) -> float:
    return float(1 / (own[BIAS_PRECISION] + BIAS_PRIOR_PRECISION))


@inline
def _newton_step(work: Array, weight: float, longest_step: float) -> float:
    """Move towards the outputs at which the loss and the beliefs balance. Returns how far."""
    farthest = 0.0
    for k in range(work.shape[1]):
        give = work[_VARIANCE, k] * weight
        imbalance = work[_MEAN, k] - work[_SOLUTION, k] - give * work[_SLOPE, k]
        step = imbalance / (1 + give * work[_CURVATURE, k])
        step = min(max(step, -longest_step), longest_step)
        work[_SOLUTION, k] += step
        farthest = max(farthest, abs(step))
    return farthest


@inline
def _note_errors(work: Array, weight: float, outputs: Array) -> None:
    """The ratio of the two sums is the noise's variance, over that which the curvature stands for.

    The errors are those before the row is learned. Those after it vanish under wide priors.
    """
    for k in range(work.shape[1]):
        slope, curvature = weight * work[_SLOPE, k], weight * work[_CURVATURE, k]
        outputs[k, ERROR_SUM] += slope * slope / (1 + work[_VARIANCE, k] * curvature)
        outputs[k, ERROR_COUNT] += curvature


@inline
def _change_features(
    examples: Examples, row: int, k: int, pull: float, gain: float, beliefs: Array, scratch: Scratch
) -> float:
    """Update the row's IDs. Returns how much their moves add to the mean output of all rows."""
    first, last = examples.offsets[row], examples.offsets[row + 1]
    kept, changes = scratch.features[k], scratch.changes
    room = kept.shape[1]
    lent = splat(_ZERO, LANES)
    for at in range(0, last - first, LANES):
        value = load(kept, _VALUE * room + at, LANES)
        spread = load(kept, _SPREAD * room + at, LANES)
        commonness = load(kept, _COMMONNESS * room + at, LANES)
        push = value * (_ONE - commonness) * np.float32(pull)
        move = spread * push
        own_gain = value * value * np.float32(gain)
        divisor = _ONE - spread * (_ONE - commonness) * own_gain
        added = own_gain / where(divisor > _LEAST_DIVISOR, divisor, _LEAST_DIVISOR)
        added = where(added < _MAX_PRECISION_GAIN, added, _MAX_PRECISION_GAIN)
        moved = load(kept, _WEIGHT * room + at, LANES) + move
        store(changes, _EVIDENCE * room + at, push + moved * added)
        store(changes, _PRECISION * room + at, added)
        lent += commonness * move
    # One by one, since an ID may stand in a row twice.
    evidence, precision = np.uint64(k), np.uint64(k + len(scratch.features))
    for i in range(np.uint64(last - first)):
        place = np.uint64(examples.places[np.uint64(first) + i])
        beliefs[place, evidence] += changes[_EVIDENCE, i]
        beliefs[place, precision] += changes[_PRECISION, i]
    return float(lane_sum(lent))


@inline
def _change_bias(own: Array, pull: float, gain: float, lent: float, age: int) -> None:
    variance = _bias_variance(own)
    own[BIAS] += variance * pull - lent
    precision = own[BIAS_PRECISION] + gain / max(1 - variance * gain, float(_LEAST_DIVISOR))
    forgotten = (BIAS_MEMORY - 1) / (age + _FORGETTING_DELAY)
    own[BIAS_PRECISION] = min(precision * (1 - forgotten), _MAX_BIAS_PRECISION)
    own[TOTAL_PRECISION] += min(gain, _MAX_PRECISION_GAIN)


@inline
def _add_prior_slopes(
    examples: Examples,
    row: int,
    k: int,
    pull: float,
    gain: float,
    dispersion: float,
    shared: Shared,
    scratch: Scratch,
) -> None:
    """Add the slope of the row's likelihood in each field's prior variance, times its square."""
    first, last = examples.offsets[row], examples.offsets[row + 1]
    kept, changes = scratch.features[k], scratch.changes
    room = kept.shape[1]
    per_noise = 1 / math.sqrt(dispersion)
    error = np.float32(pull * per_noise)
    surprise = _HALF * (error * error - np.float32(gain))
    for at in range(0, last - first, LANES):
        reach = load(kept, _VALUE * room + at, LANES) * load(kept, _SPREAD * room + at, LANES)
        weight = load(kept, _WEIGHT * room + at, LANES) * np.float32(per_noise)
        rarity = _ONE - load(kept, _COMMONNESS * room + at, LANES)
        slope = (error * weight + surprise * reach) * reach * rarity
        store(changes, _PRIOR_SLOPE * room + at, slope)
    for i in range(np.uint64(last - first)):
        field = np.uint64(examples.fields[np.uint64(first) + i])
        shared.prior_slopes[k, field] += changes[_PRIOR_SLOPE, i]
