"""Find the columns whose values a model suddenly does not know, as when IDs get a new spelling."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.kernels.values import EMPTY_ID
from manyhot.models.learner import KnownIds
from manyhot.models.model import Model

_SAMPLE_ROWS = 1_000
_LEAST_VALUES = 50
_NEARLY_ALL, _USUALLY_UNDER = 0.9, 0.5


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
    return [name for name, x in unseen.items() if x[0] < _USUALLY_UNDER and x[1] >= _NEARLY_ALL]


def _counts(model: Model, table: KnownIds, rows: Batch) -> Array:
    """Each column's seen and unseen IDs, among those of the rows that this rank owns."""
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
