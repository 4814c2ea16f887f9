"""One number for what a row is worth, where a model predicts several."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import excerpt
from manyhot.data.features.schema import Schema
from manyhot.errors import InputError
from manyhot.models.losses.loss import Loss

Values = Mapping[str, float]

# Far past any price, and small enough that the square of a worth stays finite.
_MAX_VALUE = 1e30
_NAMES_SHOWN = 10


def output_values(values: Values | None, schema: Schema, loss: Loss, option: str) -> Array:
    """The value of each of a model's outputs. One that is not named is worth nothing.

    `option` is how the caller gives the `values`.
    """
    names = loss.names or schema.labels
    if not values and not loss.names:
        return np.ones(1)
    known = ", ".join(map(excerpt, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)
    if not values:
        raise InputError(f"the model predicts {known}; say what each is worth with {option}")
    found = np.zeros(len(names))
    for name, value in values.items():
        if str(name) not in names:
            raise InputError(f"{option} names {excerpt(str(name))}, but the model predicts {known}")
        if not isinstance(value, Real) or math.isnan(value) or abs(value) > _MAX_VALUE:
            raise InputError(f"the value of {excerpt(str(name))} must be a finite number")
        found[names.index(str(name))] = value
    return found


def worths(predictions: Array, values: Array) -> Array:
    """Each row's worth. Equal rows get equal sums, which a product of matrices does not promise."""
    summed: Array = (predictions.reshape(len(predictions), len(values)) * values).sum(1)
    return summed
