"""Write a serving copy of a model."""

from pathlib import Path
from typing import Any

import numpy as np

from manyhot.checkpoint.store import check_destination
from manyhot.errors import InputError
from manyhot.models.saved import open_model
from manyhot.models.scoring import ScoringModel


def export(
    directory: Path, out: Path, *, float16: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """Leaves out optimizer state, counters and rows of zeros. Returns a summary."""
    if out.exists() and directory.exists() and out.samefile(directory):
        raise InputError(f"--out {out} is the model itself, and an export cannot go on learning")
    check_destination(out, replace=overwrite)
    dtype = "float16" if float16 else "float32"
    with open_model(directory) as saved, np.errstate(over="ignore"):
        if saved.state.export:
            raise InputError(f"{directory} is an export already; name the model that it came from")
        model = ScoringModel.of(saved, dtype, drop_zeros=True)
    if not all(np.isfinite(table.rows).all() for table in model.tables.values()):
        raise InputError(f"{directory} has weights too large for {dtype}")
    packed = model.as_export(dtype)
    packed.write(out, overwrite=overwrite, source=directory)
    return {
        "model": model.state.kind,
        "dtype": dtype,
        "ids": sum(map(len, model.tables.values())),
        "bytes": sum(array.nbytes for (part,) in packed.groups.values() for array in part.values()),
    }
