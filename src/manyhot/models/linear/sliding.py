"""Find the lists that each row mostly shares with the one before, such as a visitor's history.

Wide weights for them follow the present visitor. That predicts the very next row well, so the
priors would widen without end, and it predicts later rows badly.
"""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema

SLIDING_PRECISION = 1.0
# A list slides if a row has this much more of its neighbour's values than of a distant row's.
_LEAST_EXCESS = 0.3
_LEAST_ROWS = 100


def sliding_lists(sample: Batch, schema: Schema) -> list[int]:
    """Their fields."""
    lists = [field for field, column in enumerate(schema.columns) if column.role == "multi"]
    if not lists or len(sample) < _LEAST_ROWS:
        return []
    examples, found = sample.examples, []
    for field in lists:
        own = sample.fields == field
        features = sample.ids[own], examples[own], len(sample)
        if _shared(*features, 1) - _shared(*features, len(sample) // 2) > _LEAST_EXCESS:
            found.append(field)
    return found


def _shared(ids: Array, examples: Array, rows: int, distance: int) -> float:
    """The share of the IDs that the row at this distance has too."""
    # IDs are hashes, so an ID plus a row's number stands for that pair.
    is_shared = np.isin(ids + (examples + distance) % rows, ids + examples)
    return float(is_shared.sum() / max(len(ids), 1))
