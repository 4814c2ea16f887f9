"""What a saved model holds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.models.model import own_weights
from manyhot.models.saved import WEIGHTS, SavedModel, open_model
from manyhot.table.serving import as_floats

_COUNTS = ("ids", "nonzero_weights", "waiting_ids", "bytes")


def describe(directory: Path) -> dict[str, Any]:
    """What `manyhot inspect --json` prints. It reads all weights, and so finds any damage."""
    with open_model(directory) as saved:
        state, schema = saved.state, saved.state.schema
        size = len(schema.field_names)
        dense = saved.dense()
        counts = {name: np.zeros(size, np.int64) for name in _COUNTS}
        effects = _column_effects(saved, dense)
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


def _column_effects(saved: SavedModel, dense: Mapping[str, Array]) -> Array | None:
    """For each field, the deviation of what it added to the outputs of the rows learned.

    An ID's share of the total precision is about the share of the rows that had it. Exports and
    deep models keep no precision, and give None.
    """
    if saved.state.export or "total_precision" not in dense:
        return None
    totals = dense["total_precision"]
    size = len(saved.state.schema.field_names)
    # By field and output: the sums of the IDs' shares, times their weights to the power 0, 1, 2.
    moments = np.zeros((3, size, len(totals)))
    for part in saved.source.parts(WEIGHTS):
        if "weight" not in part:
            continue  # These IDs are waiting.
        shares = part["precision"] / np.where(totals > 0, totals, 1)
        weights = part["weight"] * dense["scale"]
        for power, output in np.ndindex(3, len(totals)):
            terms = shares[:, output] * weights[:, output] ** power
            moments[power, :, output] += np.bincount(part["field"], terms, size)
    ids_per_row, sums, squares = moments
    variances = squares - sums * sums / np.maximum(ids_per_row, 1)
    effects: Array = np.sqrt(variances.clip(min=0).mean(1))
    return effects
