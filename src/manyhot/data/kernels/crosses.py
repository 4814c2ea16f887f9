"""Cross the columns of examples that have been read, and judge which crosses would help."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.cpu.hashing import combine

_Features = tuple[Array, Array, Array]


@kernel
def first_features(offsets: Array, fields: Array, ids: Array, places: Array, out: Array) -> None:
    """Write each field's first ID to `out[places[field], example]`, unless that place is -1."""
    for example in range(len(offsets) - 1):
        for i in range(offsets[example + 1] - 1, offsets[example] - 1, -1):
            place = places[np.uint64(fields[np.uint64(i)])]
            if place >= 0:
                out[np.uint64(place), example] = ids[np.uint64(i)]


@kernel
def append_crosses(
    offsets: Array,
    features: _Features,
    firsts: Array,
    members: Array,
    first_field: int,
    crossed: Array,
    out: _Features,
) -> None:
    """Copy the examples, each followed by its crosses, with the IDs that the encoder gives them.

    A row of `members` names rows of `firsts`, and is padded with -1. `crossed` is working space.
    """
    for cross in range(len(members)):
        ids = crossed[cross]
        for example in range(len(ids)):
            ids[example] = 0
        for member in members[cross]:
            if member >= 0:
                of_member = firsts[member]
                for example in range(len(ids)):
                    ids[example] = combine(ids[example], of_member[example])
    at, added = np.uint64(0), np.uint64(len(members))
    for example in range(len(offsets) - 1):
        first, last = np.uint64(offsets[example]), np.uint64(offsets[example + 1])
        for i in range(last - first):
            out[0][at + i] = features[0][first + i]
            out[1][at + i] = features[1][first + i]
            out[2][at + i] = features[2][first + i]
        at += last - first
        for cross in range(added):
            out[0][at + cross] = np.uint64(first_field) + cross
            out[1][at + cross] = crossed[cross, example]
            out[2][at + cross] = 1
        at += added


@kernel
def spread_ids(firsts: Array, hashes: Array) -> None:
    """Hash each row of IDs in a way of its own. The XOR of some then stands for their cross."""
    for row in range(len(firsts)):
        salt = combine(np.uint64(0), row)
        for example in range(firsts.shape[1]):
            hashes[row, example] = combine(salt, firsts[row, example])


@kernel
def cross_gain(hashes: Array, terms: Array, ridge: float, sums: Array) -> float:
    """How far the loss falls if each row takes the Newton step of the others with its hash.

    `terms` has each row's gradient and curvature. `sums` is working space of 2**k such pairs.
    """
    mask, gain = np.uint32(len(sums) - 1), 0.0
    cells = sums.flat
    for cell in range(2 * len(sums)):
        cells[cell] = 0
    for row in range(len(terms)):
        place = hashes[row] & mask
        sums[place, 0] += terms[row, 0]
        sums[place, 1] += terms[row, 1]
    for row in range(len(terms)):
        place = hashes[row] & mask
        gradient, curvature = terms[row, 0], terms[row, 1]
        step = (sums[place, 0] - gradient) / (sums[place, 1] - curvature + np.float32(ridge))
        gain += step * (gradient - curvature * step * np.float32(0.5))
    return gain
