"""Rearrange and cross examples whose features are runs of (field, ID, value)."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import prefetch
from manyhot.kernels.cpu.hashing import GOLDEN, combine

_Features = tuple[Array, Array, Array]
_AHEAD = 8


@kernel
def gather_examples(offsets: Array, features: _Features, chosen: Array, out: _Features) -> None:
    """Copy the features of the `chosen` examples, one run after another."""
    at = np.uint64(0)
    for place in range(len(chosen)):
        coming = offsets[chosen[min(place + _AHEAD, len(chosen) - 1)]]
        prefetch(features[0], coming)
        prefetch(features[1], coming)
        prefetch(features[2], coming)
        first, last = np.uint64(offsets[chosen[place]]), np.uint64(offsets[chosen[place] + 1])
        for i in range(last - first):
            out[0][at + i] = features[0][first + i]
            out[1][at + i] = features[1][first + i]
            out[2][at + i] = features[2][first + i]
        at += last - first


@kernel
def sort_into_bags(
    offsets: Array, features: _Features, num_fields: int, bags: Array, ids: Array, values: Array
) -> None:
    """Order each example's features by field, stably. `bags`, zeros at first, gets the offsets."""
    fields = features[0]
    for example in range(len(offsets) - 1):
        first_bag = example * num_fields + 1
        for i in range(offsets[example], offsets[example + 1]):
            bags[first_bag + fields[i]] += 1
        start = offsets[example]
        for bag in range(first_bag, first_bag + num_fields):
            start, bags[bag] = start + bags[bag], start
        for i in range(offsets[example], offsets[example + 1]):
            at = bags[first_bag + fields[i]]
            ids[at], values[at] = features[1][i], features[2][i]
            bags[first_bag + fields[i]] += 1


@kernel
def sum_into_bags(offsets: Array, fields: Array, values: Array, vectors: Array, out: Array) -> None:
    """Add each feature's vector, times its value, to `out[example, field]`."""
    for example in range(len(offsets) - 1):
        for i in range(offsets[example], offsets[example + 1]):
            for column in range(vectors.shape[1]):
                out[example, fields[i], column] += values[i] * vectors[i, column]


@kernel
def first_features(offsets: Array, fields: Array, ids: Array, out: Array) -> None:
    """Write the first ID of each field to `out[field, example]`. Later fields are passed over."""
    for example in range(len(offsets) - 1):
        for i in range(offsets[example + 1] - 1, offsets[example] - 1, -1):
            if fields[i] < len(out):
                out[fields[i], example] = ids[i]


@kernel
def cross_ids(left: Array, right: Array, out: Array) -> None:
    """The ID of each pair, as the encoder gives it to a cross."""
    for i in range(len(out)):
        out[i] = combine(combine(np.uint64(0), left[i]), right[i])


@kernel
def cross_gain(left: Array, right: Array, terms: Array, ridge: float, sums: Array) -> float:
    """How far the loss falls if each row takes the Newton step of the others with its two IDs.

    `terms` has each row's slope and curvature. `sums` is working space of 2**k such pairs.
    """
    mask, gain = np.uint64(len(sums) - 1), 0.0
    for cell in range(len(sums)):
        sums[cell, 0] = sums[cell, 1] = 0
    for row in range(len(terms)):
        place = combine(np.uint64(left[row]) * GOLDEN, right[row]) & mask
        sums[place, 0] += terms[row, 0]
        sums[place, 1] += terms[row, 1]
    for row in range(len(terms)):
        place = combine(np.uint64(left[row]) * GOLDEN, right[row]) & mask
        slope, curvature = terms[row, 0], terms[row, 1]
        step = (sums[place, 0] - slope) / (sums[place, 1] - curvature + ridge)
        gain += step * (slope - curvature * step / 2)
    return gain
