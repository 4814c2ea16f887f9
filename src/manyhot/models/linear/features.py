"""The part of the update that goes through a row's features, on vectors.

Outputs are taken in groups of up to LANES. A vector holds a group's outputs for as many features
as fit, so that one output and a thousand both fill it.
"""

from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import lanes_for, read, write
from manyhot.kernels.compiler.jit import inline
from manyhot.kernels.compiler.simd import (
    absolute,
    lane_count,
    lane_numbers,
    load,
    splat,
    spread,
    store,
    tile,
    tile_sums,
    where,
)
from manyhot.models.linear.layout import CommonArrays, KernelRows

LANES = 16
# The rows of `Scratch.terms`: those that the functions here take, and the sums that they give.
PER_TOTAL, PULL, GAIN, PER_NOISE, ERROR, SURPRISE, MEAN_SUM, VARIANCE_SUM, LENT_SUM = range(9)
_TERMS = 9
# The rows of `Scratch.kept[group]`.
_VALUE, _WEIGHT, _VARIANCE, _COMMONNESS = range(4)
# The rows of `Scratch.changes`.
_EVIDENCE, _PRECISION, _PRIOR_GRADIENT = range(3)

# These keep every number finite in float32, whatever the values, weights and labels.
MAX_PRECISION_GAIN = np.float32(1e9)
LEAST_DIVISOR = np.float32(1e-6)
UNSEEN_PRECISION = np.float32(1e-3)
_ZERO, _ONE = np.float32(0), np.float32(1)


class Scratch(NamedTuple):
    """Working space. `terms` has a column for each output, and zeros in any further lanes."""

    terms: Array
    kept: Array
    changes: Array

    @staticmethod
    def for_rows(outputs: int, widest: int) -> "Scratch":
        width = lanes_for(outputs, LANES)
        groups = -(-outputs // width)
        room = widest * width + LANES
        return Scratch(
            np.zeros((_TERMS, groups * width), np.float32),
            np.empty((groups, 4, room), np.float32),
            np.empty((3, room), np.float32),
        )


class Group(NamedTuple):
    """Some outputs of one row.

    Attributes:
        first, size: the row's first feature, and how many it has.
        start, outputs: the group's first output, and how many it has.
        of_outputs, of_features: zeros, with as many lanes as a vector has of each.
    """

    first: int
    size: int
    start: int
    outputs: int
    of_outputs: Any
    of_features: Any


@inline
def predict(
    group: Group, examples: KernelRows, beliefs: Array, shared: CommonArrays, scratch: Scratch
) -> None:
    """Sum the features' means and variances. What the update needs again is kept."""
    width, zeros = lane_count(group.of_outputs), splat(_ZERO, LANES)
    kept = scratch.kept[group.start // width]
    room = kept.shape[1]
    _gather(group, examples, beliefs, shared.prior_precisions, kept)
    threshold = tile(_read(group, shared.thresholds, group.start), zeros)
    per_total = _term(group, scratch, PER_TOTAL)
    is_output = tile(lane_numbers(group.of_outputs), zeros) < np.float32(group.outputs)
    means = variances = zeros
    for done in range(0, group.size, lane_count(group.of_features)):
        at, left = done * width, group.size - done
        evidence = load(kept, _WEIGHT * room + at, LANES)
        precision = load(kept, _COMMONNESS * room + at, LANES)
        prior = load(kept, _VARIANCE * room + at, LANES)
        is_in_row = lane_numbers(splat(np.int32(0), LANES)) < np.int32(left * width)
        counts = is_in_row & is_output & (precision >= _ZERO)
        values = read(examples.values, group.first + done, left, group.of_features)
        value = where(counts, spread(values, zeros), _ZERO)
        variance = where(counts, _ONE / (precision + prior), _ZERO)
        shrunk = evidence - where(evidence > _ZERO, threshold, zeros - threshold)
        weight = where(counts & (absolute(evidence) > threshold), shrunk, _ZERO) * variance
        # The share of the rows that have this feature. That much of it repeats the intercept.
        share = (precision + UNSEEN_PRECISION) * per_total
        is_common = (value == _ONE) & (share >= np.float32(shared.least_common))
        commonness = where(is_common, where(share < _ONE, share, _ONE), _ZERO)
        means += value * weight
        variances += value * value * variance * (_ONE - commonness)
        store(kept, _VALUE * room + at, value)
        store(kept, _WEIGHT * room + at, weight)
        store(kept, _VARIANCE * room + at, variance)
        store(kept, _COMMONNESS * room + at, commonness)
    _put_sums(group, scratch, MEAN_SUM, means)
    _put_sums(group, scratch, VARIANCE_SUM, variances)


@inline
def change(
    group: Group, examples: KernelRows, beliefs: Array, outputs: int, scratch: Scratch
) -> None:
    """Update the row's IDs, and sum how much their moves add to the mean output of all rows."""
    width = lane_count(group.of_outputs)
    kept, changes = scratch.kept[group.start // width], scratch.changes
    room = kept.shape[1]
    pull, gain = _term(group, scratch, PULL), _term(group, scratch, GAIN)
    lent = splat(_ZERO, LANES)
    for at in range(0, group.size * width, LANES):
        value = load(kept, _VALUE * room + at, LANES)
        variance = load(kept, _VARIANCE * room + at, LANES)
        commonness = load(kept, _COMMONNESS * room + at, LANES)
        push = value * (_ONE - commonness) * pull
        move = variance * push
        own_gain = value * value * gain
        divisor = _ONE - variance * (_ONE - commonness) * own_gain
        added = own_gain / where(divisor > LEAST_DIVISOR, divisor, LEAST_DIVISOR)
        added = where(added < MAX_PRECISION_GAIN, added, MAX_PRECISION_GAIN)
        moved = load(kept, _WEIGHT * room + at, LANES) + move
        store(changes, _EVIDENCE * room + at, push + moved * added)
        store(changes, _PRECISION * room + at, added)
        lent += commonness * move
    # One by one, since an ID may stand in a row twice.
    for i in range(group.size):
        place = examples.places[np.uint64(group.first + i)] * beliefs.shape[1] + group.start
        evidence, precision = _read(group, beliefs, place), _read(group, beliefs, place + outputs)
        evidence += read(changes, _EVIDENCE * room + i * width, width, group.of_outputs)
        precision += read(changes, _PRECISION * room + i * width, width, group.of_outputs)
        # The evidence's spare lanes may hold old precisions, so it goes first.
        write(beliefs, place, _reach(group, beliefs, place), evidence)
        write(beliefs, place + outputs, _reach(group, beliefs, place + outputs), precision)
    _put_sums(group, scratch, LENT_SUM, lent)


@inline
def add_prior_gradients(
    group: Group, examples: KernelRows, gradients: Array, scratch: Scratch
) -> None:
    """Add the gradient of the row's likelihood in each field's prior variance, times its square."""
    width = lane_count(group.of_outputs)
    kept, changes = scratch.kept[group.start // width], scratch.changes
    room = kept.shape[1]
    per_noise = _term(group, scratch, PER_NOISE)
    error, surprise = _term(group, scratch, ERROR), _term(group, scratch, SURPRISE)
    for at in range(0, group.size * width, LANES):
        reach = load(kept, _VALUE * room + at, LANES) * load(kept, _VARIANCE * room + at, LANES)
        weight = load(kept, _WEIGHT * room + at, LANES) * per_noise
        rarity = _ONE - load(kept, _COMMONNESS * room + at, LANES)
        store(
            changes,
            _PRIOR_GRADIENT * room + at,
            (error * weight + surprise * reach) * reach * rarity,
        )
    for lane in range(group.outputs):
        own = gradients[np.uint64(group.start + lane)]
        for i in range(group.size):
            field = np.uint64(examples.fields[np.uint64(group.first + i)])
            own[field] += changes[_PRIOR_GRADIENT, np.uint64(i * width + lane)]


@inline
def _gather(group: Group, examples: KernelRows, beliefs: Array, priors: Array, kept: Array) -> None:
    """One feature at a time, since a gather takes some processors four times as long."""
    width, room, outputs = lane_count(group.of_outputs), kept.shape[1], priors.shape[1]
    for i in range(group.size):
        feature = np.uint64(group.first + i)
        place = examples.places[feature] * beliefs.shape[1] + group.start
        prior = examples.fields[feature] * outputs + group.start
        store(kept, _WEIGHT * room + i * width, _read(group, beliefs, place))
        store(kept, _COMMONNESS * room + i * width, _read(group, beliefs, place + outputs))
        store(kept, _VARIANCE * room + i * width, _read(group, priors, prior))


@inline
def _reach(group: Group, array: Array, at: int) -> int:
    """Masks are slow on some processors, so spare lanes take whatever follows, and leave it be."""
    return group.outputs if group.outputs == lane_count(group.of_outputs) else array.size - at


@inline
def _read(group: Group, array: Array, at: int) -> Any:
    return read(array, at, _reach(group, array, at), group.of_outputs)


@inline
def _term(group: Group, scratch: Scratch, term: int) -> Any:
    """Each output's, in every lane of that output."""
    at = term * scratch.terms.shape[1] + group.start
    own = read(scratch.terms, at, lane_count(group.of_outputs), group.of_outputs)
    return tile(own, splat(_ZERO, LANES))


@inline
def _put_sums(group: Group, scratch: Scratch, term: int, vector: Any) -> None:
    at = term * scratch.terms.shape[1] + group.start
    store(scratch.terms, at, tile_sums(vector, group.of_outputs))
