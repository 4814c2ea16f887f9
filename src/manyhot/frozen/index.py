"""A perfect hash of a fixed set of IDs, which takes only remainders and reads to evaluate.

An ID's remainder by the number of buckets picks a bucket. Each bucket has a modulus under which its
few IDs differ, and a start: the ID's place is that start plus its remainder by that modulus. IDs
that are alone in their buckets fill the places that the others leave, so that none is spare.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array


class PerfectHash(NamedTuple):
    """The start and the modulus of each bucket, and each ID's place, counted from 0."""

    starts: Array
    moduli: Array
    places: Array


def perfect_hash(ids: Array) -> PerfectHash:
    """The hash of these distinct IDs. An empty bucket leads to place 0, whose ID then differs."""
    count = _prime_from(len(ids))
    while (found := _with_buckets(ids, count)) is None:
        # A quarter more buckets leave more IDs alone.
        count = _prime_from(count + count // 4 + 1)
    return found


def _with_buckets(ids: Array, count: int) -> PerfectHash | None:
    """The hash with this many buckets, or None if too few IDs are alone to fill the gaps."""
    buckets = ids % count
    sizes = np.bincount(buckets, minlength=count)
    is_alone = sizes[buckets] == 1
    shared = np.flatnonzero(~is_alone)
    moduli = _separating_moduli(ids[shared], buckets[shared], count)
    remainders = ids % moduli[buckets]

    lowest = moduli - 1
    np.minimum.at(lowest, buckets[shared], remainders[shared])
    highest = np.full(count, -1)
    np.maximum.at(highest, buckets[shared], remainders[shared])
    spans = highest + 1 - lowest
    if spans.sum() > len(ids):
        return None
    starts = np.where(sizes > 1, spans.cumsum() - spans - lowest, 0)
    places = starts[buckets] + remainders
    is_free = np.ones(len(ids), np.bool_)
    is_free[places[shared]] = False
    places[is_alone] = starts[buckets[is_alone]] = np.flatnonzero(is_free)
    return PerfectHash(starts, moduli, places)


def _separating_moduli(ids: Array, buckets: Array, count: int) -> Array:
    """For each bucket, the least modulus under which its IDs differ."""
    moduli = np.ones(count, np.int64)
    for modulus in itertools.count(2):
        if not len(ids):
            break
        moduli[buckets] = modulus
        pairs = np.sort(buckets * modulus + ids % modulus)
        has_clash = np.zeros(count, np.bool_)
        has_clash[pairs[1:][pairs[1:] == pairs[:-1]] // modulus] = True
        goes_on = has_clash[buckets]
        ids, buckets = ids[goes_on], buckets[goes_on]
    return moduli


def _prime_from(least: int) -> int:
    """The first prime from `least` on. It spreads evenly spaced IDs, whatever their spacing."""
    for number in itertools.count(max(least, 2)):
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            break
    return number
