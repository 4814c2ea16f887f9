"""Find the columns that DIN attends over."""

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.selection import find_columns
from manyhot.errors import InputError

# The mean length of lists that each stand for one item.
_MOST_IDS_OF_ITEM = 1.1


def attention_fields(
    schema: Schema, sample: Batch, history: str | None, item: str | None
) -> tuple[int, int]:
    """The fields of DIN's history and item. Where not named, the pair that shares most IDs."""

    def candidates(name: str | None, roles: tuple[str, ...]) -> list[int]:
        if name is not None:
            return [find_columns([name], schema.names, "the model")[name]]
        return [field for field, column in enumerate(schema.columns) if column.role in roles]

    histories = candidates(history, ("multi", "weighted"))
    if not histories or schema.columns[histories[0]].role not in ("multi", "weighted"):
        raise InputError("din needs a history column of many IDs; name one with --multi COLUMN:SEP")
    items = candidates(item, ("id", "integer", "multi", "weighted"))
    if item is None:
        items = [field for field in items if _is_single(schema, sample, field)]
    ids = {field: sample.ids[sample.fields == field] for field in {*histories, *items}}
    distinct = {field: np.unique(found) for field, found in ids.items()}

    def likeness(pair: tuple[int, int]) -> tuple[float, int]:
        first, second = (distinct[field] for field in pair)
        shared = len(np.intersect1d(first, second, assume_unique=True))
        return shared / max(len(first) + len(second) - shared, 1), len(ids[pair[0]])

    pairs = [(first, second) for first in histories for second in items if first != second]
    best = max(pairs, key=likeness, default=None)
    if best is None or (item is None and not likeness(best)[0]):
        raise InputError(
            f"din found no column of single values with the IDs of {schema.names[histories[0]]!r}; "
            "name the two with --history and --item"
        )
    return best


def _is_single(schema: Schema, sample: Batch, field: int) -> bool:
    """A format with no types gives even a single item as a list."""
    if not schema.columns[field].holds_many:
        return True
    return bool(np.count_nonzero(sample.fields == field) <= _MOST_IDS_OF_ITEM * len(sample))
