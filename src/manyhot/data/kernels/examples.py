"""Rearrange and cross examples whose features are runs of (field, ID, value)."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import prefetch
from manyhot.kernels.cpu.hashing import combine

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
def cross_ids(left: Array, right: Array, out: Array) -> None:
    """The ID of each pair, as the encoder gives it to a cross."""
    for i in range(len(out)):
        out[i] = combine(combine(np.uint64(0), left[i]), right[i])
