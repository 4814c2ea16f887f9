"""Points of the calibration and ROC curves, from `Metrics.distribution`."""

import numpy as np

from manyhot.arrays import Array

_CALIBRATION_BINS = 15
_ROC_POINTS = 200


def calibration_curve(chances: Array, negatives: Array, positives: Array) -> list[list[float]]:
    """The predicted and the observed rate, in bins of about equal weight."""
    weights = negatives + positives
    bins = ((np.cumsum(weights) - weights / 2) / weights.sum() * _CALIBRATION_BINS).astype(int)
    totals, predicted, seen = (
        np.bincount(bins, x) for x in (weights, weights * chances, positives)
    )
    return [[predicted[b] / totals[b], seen[b] / totals[b]] for b in np.flatnonzero(totals)]


def roc_curve(negatives: Array, positives: Array) -> list[list[float]]:
    """False and true positive rates. Empty unless both labels occur."""
    if not negatives.any() or not positives.any():
        return []
    rates = [np.concatenate([[0], np.cumsum(x[::-1]) / x.sum()]) for x in (negatives, positives)]
    # The sum of the two rates is the distance along the curve.
    along = np.searchsorted(rates[0] + rates[1], np.linspace(0, 2, _ROC_POINTS))
    return [[rates[0][at], rates[1][at]] for at in np.unique(np.minimum(along, len(negatives)))]
