"""What a deep model's tables hold for some rows, on whichever rank and device they lie."""

from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.cpu.index import SLOT
from manyhot.models.deep.scorer import TABLE_GROUPS
from manyhot.models.linear.keys import FoundIds, find_keys
from manyhot.models.saved import WEIGHTS
from manyhot.models.stand_ins import Sighting
from manyhot.nn import EmbeddingTable
from manyhot.ranks import Ranks


def sighting_of(rows: Batch, tables: Mapping[str, EmbeddingTable], ranks: Ranks) -> Sighting:
    """An ID's vector is its weights and then its embedding. All ranks call it together."""
    keys = find_keys(rows)
    embeddings = tables[TABLE_GROUPS["embeddings"]]
    weights = _read(tables[WEIGHTS], "weight", keys, ranks)
    vectors = np.hstack([weights, _read(embeddings, "weight", keys, ranks)])
    # The optimizer counts each embedding's steps, in a column that it adds with the first.
    counters = [name for name in embeddings.store.core.widths if name.endswith(".steps")]
    steps = (
        _read(embeddings, counters[0], keys, ranks)[:, 0] if counters else np.zeros(len(vectors))
    )
    return Sighting(rows, keys.places, vectors, 1 / (1 + steps))


def are_known(rows: Batch, table: EmbeddingTable, ranks: Ranks) -> Array:
    """Whether each feature's ID has a row. All ranks call it together."""
    keys = find_keys(rows)
    numbers, own = _find(table, keys, ranks)
    is_known: Array = ranks.all_reduce((numbers >= 0).astype(np.float32))[own] > 0
    return is_known[keys.places]


def _read(table: EmbeddingTable, column: str, keys: FoundIds, ranks: Ranks) -> Array:
    """A column's values for the keys, with zeros for the IDs that have no row."""
    core = table.store.core
    numbers, own = _find(table, keys, ranks)
    slots = np.zeros(np.count_nonzero(numbers >= 0), SLOT)
    slots["row"] = numbers[numbers >= 0]
    values = np.zeros((len(numbers), core.widths[column]), np.float32)
    values[numbers >= 0] = core.read(slots, column)
    return ranks.all_reduce(values)[own]


def _find(table: EmbeddingTable, keys: FoundIds, ranks: Ranks) -> tuple[Array, slice]:
    """This rank's row numbers for the keys of all ranks, and where its own keys stand."""
    sizes = ranks.gather("a lookup", len(keys.ids))
    fields, ids = (ranks.all_gather("a lookup", part) for part in (keys.fields, keys.ids))
    start = sum(sizes[: ranks.rank])
    return table.store.core.find(fields, ids), slice(start, start + len(keys.ids))
