"""How much of each column a model has no weights for."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.table.serving import ServingTable


class UnseenShares:
    """A cell of one value counts by its first feature, which is the exact ID if it has one."""

    def __init__(self, schema: Schema, table: ServingTable) -> None:
        self._table = table
        self._names = schema.field_names
        self._many = np.array([c.holds_many for c in schema.columns] + [True] * len(schema.crosses))
        self._unseen, self._all = np.zeros((2, len(self._names)))

    def add(self, batch: Batch) -> None:
        examples = batch.examples
        first = np.diff(examples * len(self._names) + batch.fields, prepend=-1) != 0
        counted = first | self._many[batch.fields]
        fields, weights = batch.fields[counted], batch.weights[examples[counted]]
        unseen = self._table.find(fields, batch.ids[counted]) < 0
        self._all += np.bincount(fields, weights, len(self._names))
        self._unseen += np.bincount(fields[unseen], weights[unseen], len(self._names))

    def summary(self) -> dict[str, float | None]:
        shares: Array = self._unseen / np.where(self._all > 0, self._all, np.nan)
        pairs = zip(self._names, shares.tolist(), strict=True)
        return {name: None if np.isnan(share) else share for name, share in pairs}
