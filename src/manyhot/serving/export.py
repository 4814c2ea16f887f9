"""Write a serving copy of a model."""

from pathlib import Path
from typing import Any

import numpy as np

from manyhot.checkpoint.store import check_destination, write_checkpoint
from manyhot.errors import InputError
from manyhot.models.saved import is_export, open_model, serving_tables


def export(
    directory: Path, out: Path, *, float16: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Leaves out optimizer state, counters and rows of zeros. Returns a summary."""
    if out.exists() and directory.exists() and out.samefile(directory):
        raise InputError(f"--out {out} is the model itself, and an export cannot go on learning")
    check_destination(out, replace=overwrite)
    dtype = "float16" if float16 else "float32"
    with open_model(directory) as (checkpoint, _), np.errstate(over="ignore"):
        if is_export(checkpoint):
            raise InputError(f"{directory} is an export already; name the model that it came from")
        (dense,) = checkpoint.parts("dense")
        tables = serving_tables(checkpoint, dense, dtype, drop_zeros=True)
    if not all(np.isfinite(table.rows).all() for table in tables.values()):
        raise InputError(f"{directory} has weights too large for {dtype}")
    dense.pop("blend_system", None)
    groups = {"dense": [dense]} | {group: [table.arrays()] for group, table in tables.items()}
    state = {
        name: checkpoint.state[name] for name in ("model", "schema", "rows", "learner", "curve")
    }
    write_checkpoint(out, state | {"export": dtype}, groups, replace=overwrite)
    return {
        "model": state["model"],
        "dtype": dtype,
        "ids": sum(map(len, tables.values())),
        "bytes": sum(array.nbytes for (part,) in groups.values() for array in part.values()),
    }
