"""Tell weights that count equal rows, as GROUP BY gives them, from those that stress a row."""

import math

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.kernels.examples import cross_ids

# Counts are whole multiples of the least, this varied and this uneven.
_LEAST_DISTINCT_COUNTS = 5
_LEAST_TOP_COUNT = 10
_ROUNDING = 1e-6


def look_like_counts(weights: Array) -> bool:
    distinct = np.unique(weights)
    if len(distinct) < _LEAST_DISTINCT_COUNTS:
        return False
    counts = distinct / distinct[0]
    are_whole = np.allclose(counts, counts.round(), rtol=0, atol=_ROUNDING)
    return bool(are_whole and counts[-1] >= _LEAST_TOP_COUNT)


def are_grouped(rows: Batch) -> bool:
    """Whether rows with equal features differ in their label more often than not.

    By chance they would agree at least as often, but grouping has merged those that agree.
    """
    hashes = np.empty(len(rows.ids), np.int64)
    cross_ids(rows.ids, rows.fields.astype(np.int64) << 32 | rows.values.view(np.uint32), hashes)
    features = np.diff(np.append(0, hashes.cumsum())[rows.offsets])
    labels = np.nan_to_num(rows.labels, nan=-1).astype(np.float64).view(np.int64)
    pairs, agreeing = _equal_pairs(features), _equal_pairs(features, labels)
    # The margin keeps a few chance twins from deciding.
    return pairs - agreeing > agreeing + math.sqrt(len(rows)) / 2


def _equal_pairs(*columns: Array) -> int:
    counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2
