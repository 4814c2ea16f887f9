"""What a saved model holds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.evaluation.effects import column_effects
from manyhot.models.model import own_weights
from manyhot.models.saved import WEIGHTS, SavedModel, open_model
from manyhot.table.serving import as_floats

_COUNTS = ("ids", "nonzero_weights", "waiting_ids", "bytes")


def describe(directory: Path) -> dict[str, Any]:
    """This reads all its weights, and so checks them for damage."""
    with open_model(directory) as saved:
        state, schema = saved.state, saved.state.schema
        size = len(schema.field_names)
        dense = saved.dense()
        counts = {name: np.zeros(size, np.int64) for name in _COUNTS}
        effects = column_effects(saved, dense)
        for group, fields, weights, nbytes in _pieces(saved):
            if group == "items":  # din's history and item share these rows.
                fields = np.full_like(fields, state.learner["shape"]["item"])
            per_field = np.bincount(fields, minlength=size)
            counts["bytes"] += per_field * nbytes // max(len(fields), 1)
            if group == WEIGHTS:
                counts["waiting_ids" if weights is None else "ids"] += per_field
            if weights is not None:
                if group == WEIGHTS:
                    weights = own_weights(weights, schema)
                nonzero = np.bincount(fields, np.count_nonzero(weights, axis=1), size)
                counts["nonzero_weights"] += nonzero.astype(np.int64)
    columns = schema.describe()
    for field, column in enumerate(columns):
        column |= {name: int(per_field[field]) for name, per_field in counts.items()}
        column["effect"] = None if effects is None else float(effects[field])
    return {
        "model": state.kind,
        "version": saved.digest,
        **state.provenance.describe(),
        "format_version": saved.format_version,
        "export": state.export,
        "loss": schema.loss,
        **schema.describe_targets(),
        "rows": state.rows,
        **{name: int(per_field.sum()) for name, per_field in counts.items()},
        "dense_bytes": sum(array.nbytes for array in dense.values()),
        "settings": state.settings.to_saved(),
        "curve": state.curve,
        "columns": columns,
    }


def _pieces(saved: SavedModel) -> Iterator[tuple[str, Array, Array | None, int]]:
    """A group, some of its IDs' fields, their weights unless they are waiting, and their size."""
    if saved.state.export:
        for group, table in saved.serving_tables().items():
            yield group, table.fields, as_floats(table.rows), table.nbytes
        return
    for group in saved.state.tables:
        for part in saved.source.parts(group):
            weights = part.get("weight")
            yield group, part["field"], weights, sum(array.nbytes for array in part.values())
