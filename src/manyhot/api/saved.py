"""Open a saved model."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.checkpoint.manifest import FORMAT_VERSION
from manyhot.checkpoint.store import Checkpoint, read_checkpoint
from manyhot.data.schema import Schema
from manyhot.errors import CheckpointError
from manyhot.online.scorer import fold


@contextlib.contextmanager
def open_model(directory: Path) -> Iterator[tuple[Checkpoint, Schema]]:
    with read_checkpoint(directory) as checkpoint:
        if checkpoint.state.get("model") != "linear":
            raise CheckpointError(f"{directory} holds a checkpoint, but not one from manyhot train")
        yield checkpoint, Schema.from_json(checkpoint.state["schema"])


def describe(directory: Path) -> dict[str, Any]:
    """What a model holds. This reads all of it, and so checks it for damage."""
    with open_model(directory) as (checkpoint, schema):
        (dense,) = checkpoint.parts("dense")
        size = len(schema.field_names)
        ids, nonzero, waiting = np.zeros((3, size), np.int64)
        for part in checkpoint.parts("table"):
            if "weight" in part:
                ids += np.bincount(part["field"], minlength=size)
                nonzero += np.bincount(
                    part["field"][fold(part["weight"], dense["blend"]) != 0], minlength=size
                )
            else:
                waiting += np.bincount(part["field"], minlength=size)
    counts = {"ids": ids, "nonzero_weights": nonzero, "waiting_ids": waiting}
    return {
        "model": checkpoint.state["model"],
        "format_version": FORMAT_VERSION,
        "label": schema.label,
        "weight": schema.weight,
        "rows": checkpoint.state["rows"],
        **{name: int(per_field.sum()) for name, per_field in counts.items()},
        "settings": checkpoint.state["learner"]["settings"],
        "lanes": [
            {"lr": float(f"{lr:.3g}"), "beta": float(f"{beta:.3g}"), "share": float(share)}
            for lr, beta, share in zip(*dense["lanes"], dense["blend"][:-1], strict=True)
        ],
        "columns": [
            column | {name: int(per_field[field]) for name, per_field in counts.items()}
            for field, column in enumerate(schema.describe())
        ],
    }
