"""How much of each column a model has no weights for."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.metrics import defined


class UnseenShares:
    """Each field's share of IDs that have no row, weighted by example.

    A cell of one value counts by its first feature, which is the exact ID if it has one.
    """

    def __init__(self, schema: Schema) -> None:
        self._names = schema.field_names
        crosses = [True] * len(schema.crosses)
        self._holds_many = np.array([column.holds_many for column in schema.columns] + crosses)
        self._counts = np.zeros((len(self._names), 2))

    def count(self, batch: Batch, rows: Array | None) -> Array:
        """The weight of each field's seen and unseen IDs, for `add`. Any thread may call it.

        `rows` are those of `ScoringModel.outputs_and_rows`.
        """
        counts = np.zeros(self._counts.shape)
        if rows is not None:
            _count(batch.offsets, batch.fields, rows, batch.weights, self._holds_many, counts)
        return counts

    def add(self, counts: Array) -> None:
        self._counts += counts

    def counts(self) -> dict[str, list[float]]:
        return dict(zip(self._names, self._counts.tolist(), strict=True))

    def summary(self) -> dict[str, float | None]:
        with np.errstate(invalid="ignore"):
            shares = self._counts[:, 1] / self._counts.sum(1)
        return dict(zip(self._names, map(defined, shares), strict=True))


@kernel
def _count(
    offsets: Array, fields: Array, rows: Array, weights: Array, holds_many: Array, counts: Array
) -> None:
    for example in range(len(weights)):
        before = -1
        for i in range(np.uint64(offsets[example]), np.uint64(offsets[example + 1])):
            field = np.uint64(fields[i])
            is_counted = (fields[i] != before) | holds_many[field]
            counts[field, np.uint64(rows[i] < 0)] += weights[example] * is_counted
            before = fields[i]
