"""How much of each column a model has no weights for, and whether that has suddenly changed."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.values import EMPTY_ID
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.learner import KnownIds
from manyhot.models.metrics import defined
from manyhot.models.model import Model

_SEEN, _UNSEEN, _UNREADABLE = range(3)
# A number or a time has several features in a column of these roles, and a word has one.
_ROLES_OF_NUMBERS = ("integer", "amount", "time")
# A training judges a column by its first rows, if those have enough values.
_SAMPLE_ROWS = 1_000
_LEAST_VALUES = 50
# A column has changed if nearly all its values are new, where under half usually were.
_NEARLY_ALL, _USUALLY_UNDER = 0.9, 0.5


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


def note_unseen(model: Model, sample: Callable[[int], Batch]) -> None:
    """Bring `model.unseen` up to date, from rows that it is about to learn. All ranks call it."""
    table, names = model.learner.host_table(), model.schema.names
    latest = {name: shares[1] for name, shares in model.unseen.items() if name in names}
    model.unseen = {name: [share, share] for name, share in latest.items()}
    if table is None:
        return
    ranks = model.learner.setup.ranks
    counts = ranks.all_reduce(_counts(model, table, sample(_SAMPLE_ROWS)))
    for field, (seen, unseen) in enumerate(counts.tolist()):
        if seen + unseen < _LEAST_VALUES:
            continue
        name = names[field]
        share = unseen / (seen + unseen)
        before = latest.get(name, share)
        if name not in latest and share >= _NEARLY_ALL:
            # With no run to compare with, it is the share of the rows that brought a new ID.
            ids = ranks.total(table.size(field, admitted=True) + table.size(field, admitted=False))
            if not ids:
                continue  # The column has just been added.
            before = min(ids / max(model.rows, 1), 1)
        model.unseen[name] = [before, share]


def changed_columns(unseen: Mapping[str, Sequence[float]]) -> list[str]:
    """The columns whose values are suddenly unknown, as when IDs get a new spelling."""
    return [name for name, x in unseen.items() if x[0] < _USUALLY_UNDER and x[1] >= _NEARLY_ALL]


def _counts(model: Model, table: KnownIds, rows: Batch) -> Array:
    """Each column's seen and unseen IDs, among those of the rows that this rank owns.

    Unlike `UnseenShares` it counts all of a time's features, since some are new every day.
    """
    columns, ranks = model.schema.columns, model.learner.setup.ranks
    is_first = np.diff(rows.fields, prepend=-1) != 0
    is_first |= np.diff(rows.examples, prepend=-1) != 0
    # An integer's ranges stay known when its IDs change.
    integers = [field for field, column in enumerate(columns) if column.role == "integer"]
    counted = (rows.fields >= 0) & (rows.fields < len(columns))
    counted &= is_first | ~np.isin(rows.fields, integers)
    fields, ids = rows.fields[counted], rows.ids[counted]
    is_unseen = table.find(fields, ids) < 0
    # Empty cells that the model knows say nothing about the column's values.
    tells = is_unseen | (ids != EMPTY_ID.view(np.int64))
    tells &= ranks.owners(fields, ids) == ranks.rank
    places = 2 * fields[tells] + is_unseen[tells]
    return np.bincount(places, minlength=2 * len(columns)).reshape(-1, 2)
