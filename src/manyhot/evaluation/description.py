"""What a saved model holds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.manifest import FORMAT_VERSION
from manyhot.checkpoint.store import Checkpoint
from manyhot.models.saved import (
    is_export,
    open_model,
    serving_tables,
    serving_weights,
    table_widths,
)

_COUNTS = ("ids", "nonzero_weights", "waiting_ids", "bytes")


def describe(directory: Path) -> dict[str, Any]:
    """This reads all its weights, and so checks them for damage."""
    with open_model(directory) as (checkpoint, schema):
        state, size = checkpoint.state, len(schema.field_names)
        (dense,) = checkpoint.parts("dense")
        counts = {name: np.zeros(size, np.int64) for name in _COUNTS}
        for group, fields, weights, nbytes in _pieces(checkpoint, dense):
            if group == "items":  # din's history and item share these rows.
                fields = np.full_like(fields, state["learner"]["shape"]["item"])
            per_field = np.bincount(fields, minlength=size)
            counts["bytes"] += per_field * nbytes // max(len(fields), 1)
            if group == "table":
                counts["waiting_ids" if weights is None else "ids"] += per_field
            if weights is not None:
                nonzero = np.bincount(fields, np.count_nonzero(weights, axis=1), size)
                counts["nonzero_weights"] += nonzero.astype(np.int64)
    lanes = zip(*dense["lanes"], dense["blend"][:-1], strict=True) if "lanes" in dense else ()
    return {
        "model": state["model"],
        "format_version": FORMAT_VERSION,
        "export": state.get("export"),
        "loss": schema.loss,
        "label": schema.label,
        "classes": schema.classes,
        "weight": schema.weight,
        "rows": state["rows"],
        **{name: int(per_field.sum()) for name, per_field in counts.items()},
        "dense_bytes": sum(array.nbytes for array in dense.values()),
        "settings": state["learner"]["settings"],
        "lanes": [
            {"lr": float(f"{lr:.3g}"), "beta": float(f"{beta:.3g}"), "share": float(share)}
            for lr, beta, share in lanes
        ],
        "curve": state["curve"],
        "columns": [
            column | {name: int(per_field[field]) for name, per_field in counts.items()}
            for field, column in enumerate(schema.describe())
        ],
    }


def _pieces(
    checkpoint: Checkpoint, dense: Mapping[str, Array]
) -> Iterator[tuple[str, Array, Array | None, int]]:
    """A group, some of its IDs' fields, their weights unless they are waiting, and their size."""
    if is_export(checkpoint):
        for group, table in serving_tables(checkpoint, dense).items():
            yield group, table.fields, table.rows, sum(x.nbytes for x in table.arrays().values())
        return
    for group in table_widths(checkpoint):
        for part in checkpoint.parts(group):
            weights = serving_weights(part, dense) if "weight" in part else None
            yield group, part["field"], weights, sum(array.nbytes for array in part.values())
