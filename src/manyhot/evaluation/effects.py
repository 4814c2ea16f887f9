"""How much each column of a linear model matters, from the model alone."""

from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.models.saved import WEIGHTS, SavedModel


def column_effects(saved: SavedModel, dense: Mapping[str, Array]) -> Array | None:
    """For each field, the deviation of what it added to the outputs of the rows learned.

    An ID's share of the total precision is about the share of the rows that had it. Exports and
    deep models keep no precision, and give None.
    """
    if saved.state.export or "total_precision" not in dense:
        return None
    totals = dense["total_precision"]
    size = len(saved.state.schema.field_names)
    # By field and output: the sums of the IDs' shares, times their weights to the power 0, 1, 2.
    moments = np.zeros((3, size, len(totals)))
    for part in saved.source.parts(WEIGHTS):
        if "weight" not in part:
            continue  # These IDs are waiting.
        shares = part["precision"] / np.where(totals > 0, totals, 1)
        weights = part["weight"] * dense["scale"]
        for power, output in np.ndindex(3, len(totals)):
            terms = shares[:, output] * weights[:, output] ** power
            moments[power, :, output] += np.bincount(part["field"], terms, size)
    ids_per_row, sums, squares = moments
    variances = squares - sums * sums / np.maximum(ids_per_row, 1)
    effects: Array = np.sqrt(variances.clip(min=0).mean(1))
    return effects
