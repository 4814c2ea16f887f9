"""The update of Gaussian weights by one row after another. docs/linear.md has the formulas."""

import functools
import math
from collections.abc import Callable

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import splat
from manyhot.models.linear import features
from manyhot.models.linear.features import LANES, Group, Scratch
from manyhot.models.linear.layout import (
    BIAS,
    BIAS_PRECISION,
    ERROR_COUNT,
    ERROR_SUM,
    TOTAL_PRECISION,
    CommonArrays,
    KernelRows,
)
from manyhot.models.losses.loss import Loss

# The rows of the kernel's `work`, which has a column for each output.
_MEAN, _VARIANCE, _SOLUTION, _GRADIENT, _CURVATURE, _PULL, _GAIN = range(7)
WORK_ROWS = 7

BIAS_PRIOR_PRECISION = 0.25
# The intercept remembers about one in this many of the rows so far. Were it slower, the present
# weekday would take up a change of the rate; were it quicker, fewer rows could be outstanding.
BIAS_MEMORY = 12
_FORGETTING_DELAY = 200

_MAX_NEWTON_STEPS = 60
# After a step this short, the error left is of the order of its square.
_SHORT_STEP = 0.2
# A row with more is passed over, so that every number stays finite in float32.
_MAX_VARIANCE = 1e12
_ZERO, _ONE = np.float32(0), np.float32(1)


def update_kernel(loss: Loss) -> Callable[..., None]:
    width = lanes_for(loss.output_count, LANES)
    is_even = loss.output_count % width == 0
    return _kernel_for(loss.row_derivatives, loss.longest_step, loss.has_dispersion, width, is_even)


@functools.cache
def _kernel_for(
    derivatives: Callable[..., None],
    longest_step: float,
    has_dispersion: bool,
    width: int,
    is_even: bool,
) -> Callable[..., None]:
    """`Loss` explains the first three. `is_even` if every group has `width` outputs."""
    features_in_vector = LANES // width

    @kernel
    def learn_rows(
        start: int,
        stop: int,
        examples: KernelRows,
        beliefs: Array,
        shared: CommonArrays,
        ages: Array,
        tunes_priors: bool,
        room: tuple[Array, Scratch],
        outputs: Array,
    ) -> None:
        """Write each row's outputs, and only then learn it. `ages` count the rows before each."""
        work, scratch = room
        # A constant lets the compiler drop the loops over one output.
        count = 1 if width == 1 else outputs.shape[1]
        zeros = splat(_ZERO, width), splat(_ZERO, features_in_vector)
        for row in range(start, stop):
            first = examples.offsets[row]
            size = examples.offsets[row + 1] - first
            _prepare_prediction(count, shared.outputs, scratch.terms)
            for k in range(0, count, width):
                group = Group(first, size, k, width if is_even else min(width, count - k), *zeros)
                features.predict(group, examples, beliefs, shared, scratch)
            if not _finish_prediction(
                count, shared.outputs, scratch.terms, examples.bases[row], work, outputs[row]
            ):
                continue

            weight = np.float64(examples.weights[row])
            for attempt in range(_MAX_NEWTON_STEPS):
                derivatives(
                    work[_SOLUTION, :count], examples.labels[row], work[_GRADIENT], work[_CURVATURE]
                )
                if has_dispersion and attempt == 0:
                    _note_errors(count, work, weight, shared.outputs)
                if _newton_step(count, work, weight, longest_step) < _SHORT_STEP * longest_step:
                    break

            _prepare_changes(count, work, weight, scratch.terms)
            if tunes_priors:
                _prepare_prior_gradients(count, work, shared.outputs, has_dispersion, scratch.terms)
            for k in range(0, count, width):
                group = Group(first, size, k, width if is_even else min(width, count - k), *zeros)
                features.change(group, examples, beliefs, count, scratch)
                if tunes_priors:
                    features.add_prior_gradients(group, examples, shared.prior_gradients, scratch)
            forgotten = (BIAS_MEMORY - 1) / (ages[row] + _FORGETTING_DELAY)
            for k in range(count):
                if work[_GAIN, k] > 0:
                    lent = scratch.terms[features.LENT_SUM, k]
                    _change_bias(shared.outputs[k], work[_PULL, k], work[_GAIN, k], lent, forgotten)

    return learn_rows


@inline
def _prepare_prediction(count: int, outputs: Array, terms: Array) -> None:
    for k in range(count):
        total = np.float32(outputs[k, TOTAL_PRECISION]) + features.UNSEEN_PRECISION
        terms[features.PER_TOTAL, k] = _ONE / total


@inline
def _finish_prediction(
    count: int, outputs: Array, terms: Array, base: float, work: Array, means: Array
) -> bool:
    """Returns whether the row can be learned."""
    is_finite = True
    for k in range(count):
        means[k] = outputs[k, BIAS] + terms[features.MEAN_SUM, k]
        work[_MEAN, k] = work[_SOLUTION, k] = means[k] + base
        work[_VARIANCE, k] = _bias_variance(outputs[k]) + terms[features.VARIANCE_SUM, k]
        is_finite &= work[_VARIANCE, k] < _MAX_VARIANCE
    return is_finite


@inline
def _bias_variance(own: Array) -> float:
    return float(1 / (own[BIAS_PRECISION] + BIAS_PRIOR_PRECISION))


@inline
def _newton_step(count: int, work: Array, weight: float, longest_step: float) -> float:
    """Move towards the outputs at which the loss and the beliefs balance. Returns how far."""
    farthest = 0.0
    for k in range(count):
        give = work[_VARIANCE, k] * weight
        imbalance = work[_MEAN, k] - work[_SOLUTION, k] - give * work[_GRADIENT, k]
        step = imbalance / (1 + give * work[_CURVATURE, k])
        step = min(max(step, -longest_step), longest_step)
        work[_SOLUTION, k] += step
        farthest = max(farthest, abs(step))
    return farthest


@inline
def _note_errors(count: int, work: Array, weight: float, outputs: Array) -> None:
    """The ratio of the two sums is the noise's variance, over that which the curvature stands for.

    The errors are those before the row is learned. Those after it vanish under wide priors.
    """
    for k in range(count):
        gradient, curvature = weight * work[_GRADIENT, k], weight * work[_CURVATURE, k]
        outputs[k, ERROR_SUM] += gradient * gradient / (1 + work[_VARIANCE, k] * curvature)
        outputs[k, ERROR_COUNT] += curvature


@inline
def _prepare_changes(count: int, work: Array, weight: float, terms: Array) -> None:
    """An output for which the row has no label has no curvature, and so no pull and no gain."""
    for k in range(count):
        curvature = weight * work[_CURVATURE, k]
        pull = (work[_SOLUTION, k] - work[_MEAN, k]) / work[_VARIANCE, k] if curvature else 0.0
        gain = curvature / (1 + work[_VARIANCE, k] * curvature)
        work[_PULL, k], work[_GAIN, k] = pull, gain
        terms[features.PULL, k], terms[features.GAIN, k] = pull, gain


@inline
def _prepare_prior_gradients(
    count: int, work: Array, outputs: Array, has_dispersion: bool, terms: Array
) -> None:
    for k in range(count):
        dispersion = outputs[k, ERROR_SUM] / outputs[k, ERROR_COUNT] if has_dispersion else 1.0
        per_noise = error = surprise = 0.0
        if dispersion > 0:
            per_noise = 1 / math.sqrt(dispersion)
            error = work[_PULL, k] * per_noise
            surprise = (error * error - work[_GAIN, k]) / 2
        terms[features.PER_NOISE, k] = per_noise
        terms[features.ERROR, k] = error
        terms[features.SURPRISE, k] = surprise


@inline
def _change_bias(own: Array, pull: float, gain: float, lent: float, forgotten: float) -> None:
    variance = _bias_variance(own)
    own[BIAS] += variance * pull - lent
    precision = own[BIAS_PRECISION] + gain / max(1 - variance * gain, float(features.LEAST_DIVISOR))
    own[BIAS_PRECISION] = precision * (1 - forgotten)
    own[TOTAL_PRECISION] += min(gain, features.MAX_PRECISION_GAIN)
