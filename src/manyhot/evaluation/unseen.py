"""How much of each column a model has no weights for."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.values import EMPTY_ID
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.metrics import defined

_SEEN, _UNSEEN, _UNREADABLE = range(3)
# A number or a time has several features in a column of these roles, and a word has one.
_ROLES_OF_NUMBERS = ("integer", "amount", "time")


class UnseenShares:
    """Each field's share of IDs that have no row, weighted by example.

    A cell of one value counts by its first feature, which is the exact ID if it has one.
    """

    def __init__(self, schema: Schema) -> None:
        self._names = schema.field_names
        crosses = [True] * len(schema.crosses)
        self._holds_many = np.array([column.holds_many for column in schema.columns] + crosses)
        of_numbers = [column.role in _ROLES_OF_NUMBERS for column in schema.columns]
        self._holds_numbers = np.array(of_numbers + [False] * len(crosses))
        self._counts = np.zeros((len(self._names), 3))

    def count(self, batch: Batch, rows: Array | None) -> Array:
        """The weight of each field's seen and unseen IDs, for `add`. Any thread may call it.

        The third count is of the unseen words where a number or a time belongs.
        `rows` are those of `ScoringModel.outputs_and_rows`.
        """
        counts = np.zeros(self._counts.shape)
        if rows is not None:
            holds = self._holds_many, self._holds_numbers
            _count(batch.offsets, batch.fields, batch.ids, rows, batch.weights, *holds, counts)
        return counts

    def add(self, counts: Array) -> None:
        self._counts += counts

    def counts(self) -> dict[str, list[float]]:
        return dict(zip(self._names, self._counts.tolist(), strict=True))

    def summary(self) -> dict[str, float | None]:
        with np.errstate(invalid="ignore"):
            shares = self._counts[:, _UNSEEN] / self._counts[:, [_SEEN, _UNSEEN]].sum(1)
        return dict(zip(self._names, map(defined, shares), strict=True))


@kernel
def _count(
    offsets: Array,
    fields: Array,
    ids: Array,
    rows: Array,
    weights: Array,
    holds_many: Array,
    holds_numbers: Array,
    counts: Array,
) -> None:
    for example in range(len(weights)):
        before, end = -1, np.uint64(offsets[example + 1])
        for i in range(np.uint64(offsets[example]), end):
            field = np.uint64(fields[i])
            is_first = fields[i] != before
            is_unseen = rows[i] < 0
            counts[field, np.uint64(is_unseen)] += weights[example] * (is_first | holds_many[field])
            if is_unseen & is_first & holds_numbers[field]:
                following = np.uint64(i) + np.uint64(1)
                is_alone = following == end or fields[following] != fields[i]
                if is_alone and ids[i] != np.int64(EMPTY_ID):
                    counts[field, _UNREADABLE] += weights[example]
            before = fields[i]
