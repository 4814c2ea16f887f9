"""Write a serving copy of a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.errors import InputError
from manyhot.models.deep.scorer import EMBEDDING_GROUPS
from manyhot.models.saved import open_model
from manyhot.models.scoring import ScoringModel


def export(directory: Path, out: Path, *, dtype: str, overwrite: bool) -> dict[str, Any]:
    """Write the copy, without optimizer state, counters and rows of zeros. Returns a summary.

    With the `dtype` int8, tables that hold no embeddings are in float16: their rows are too short
    to carry a scale.
    """
    floats = "float16" if dtype == "int8" else dtype
    with open_model(directory) as saved, np.errstate(over="ignore"):
        if saved.state.export:
            raise InputError(f"{directory} is an export already; name the model that it came from")
        model = ScoringModel.of(saved, floats, drop_zeros=True)
    if not all(np.isfinite(table.rows).all() for table in model.tables.values()):
        raise InputError(f"{directory} has weights too large for {floats}")
    embeddings = model.tables.keys() & EMBEDDING_GROUPS
    if dtype == "int8" and embeddings:
        small = {group: model.tables[group].in_int8() for group in embeddings}
        model = replace(model, tables={**model.tables, **small})
    else:
        dtype = floats
    packed = model.as_export(dtype)
    packed.write(out, overwrite=overwrite, source=directory)
    return {
        "model": model.state.kind,
        "dtype": dtype,
        "ids": sum(map(len, model.tables.values())),
        "bytes": sum(array.nbytes for (part,) in packed.groups.values() for array in part.values()),
    }
