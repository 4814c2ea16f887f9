"""Check the labels and weights that are given beside a table in memory."""

from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from manyhot.arrays import Array
from manyhot.data.features.labels import MAX_NUMBER, Classes, same_class
from manyhot.data.frames import Frame
from manyhot.errors import InputError


def target_values(frame: Frame, y: Any) -> Array:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None")
    values: Array = frame.column(y) if isinstance(y, str) else column_or_1d(y, warn=True)
    if len(values) != frame.rows:
        raise InputError(f"X has {frame.rows:,} rows, but y has {len(values):,}")
    return values


def distinct_labels(values: Array) -> tuple[list[Any], Array]:
    try:
        found, inverse = np.unique(values, return_inverse=True)
    except TypeError:
        raise InputError("y has missing labels, or labels of several types") from None
    if any(label is None or label != label for label in found):
        raise InputError("y has missing labels")
    return [np.asarray(label).item() for label in found], inverse


def as_labels(values: Array, classes: Classes | None) -> Array:
    if classes is None:
        numbers = values.astype(np.float64)
        if not (np.abs(numbers) <= MAX_NUMBER).all():
            raise InputError(f"y must be numbers between -{MAX_NUMBER} and {MAX_NUMBER}, not NaN")
        return numbers
    found, inverse = distinct_labels(values)
    sides = []
    for label in found:
        exact = [side for side in (1, 0) if label == classes[side]]
        alike = [side for side in (1, 0) if same_class(label, classes[side])]
        if not exact and not alike:
            raise InputError(f"y holds {label!r}, which is neither of the classes {classes}")
        sides.append((exact or alike)[0])
    return np.array(sides, np.float32)[inverse]


def as_weights(frame: Frame, sample_weight: Any) -> Array | None:
    if sample_weight is None:
        return None
    weights = np.array(sample_weight, np.float64)
    if weights.shape != (frame.rows,) or not ((weights >= 0) & (weights <= MAX_NUMBER)).all():
        raise InputError(f"sample_weight must be one number from 0 to {MAX_NUMBER} for each row")
    return weights
