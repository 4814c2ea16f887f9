"""Open a saved model: a checkpoint from training, or an export."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.checkpoint.store import Checkpoint, read_checkpoint
from manyhot.data.features.schema import Schema
from manyhot.errors import CheckpointError
from manyhot.models.linear.scorer import fold
from manyhot.table.serving import ServingTable


@contextlib.contextmanager
def open_model(directory: Path) -> Iterator[tuple[Checkpoint, Schema]]:
    with read_checkpoint(directory) as checkpoint:
        if not {"model", "schema"} <= checkpoint.state.keys():
            raise CheckpointError(f"{directory} holds a checkpoint, but not one from manyhot train")
        yield checkpoint, Schema.from_json(checkpoint.state["schema"])


def is_export(checkpoint: Checkpoint) -> bool:
    return "export" in checkpoint.state


def table_widths(checkpoint: Checkpoint) -> dict[str, int]:
    """The groups that hold tables, and the weights per ID that scoring takes from each."""
    if checkpoint.state["model"] == "linear":
        return {"table": 1}
    learner = checkpoint.state["learner"]
    return {
        group: 1 if group == "table" else learner["shape"]["dim"] for group in learner["tables"]
    }


def serving_weights(part: Mapping[str, Array], dense: Mapping[str, Array]) -> Array:
    """The linear model's lanes fold into one weight."""
    return fold(part["weight"], dense["blend"])[:, None] if "blend" in dense else part["weight"]


def serving_tables(
    checkpoint: Checkpoint,
    dense: Mapping[str, Array],
    dtype: DTypeLike = "float32",
    *,
    drop_zeros: bool = False,
) -> dict[str, ServingTable]:
    """An export's tables are mapped as they are. Others are built, without their state."""
    widths = table_widths(checkpoint)
    if is_export(checkpoint):
        return {group: ServingTable(*checkpoint.parts(group, mapped=True)) for group in widths}

    def parts(group: str) -> Iterator[dict[str, Array]]:
        for part in checkpoint.parts(group):
            if "weight" in part:
                weight = serving_weights(part, dense).astype(dtype)
                kept = weight.any(1) if drop_zeros else slice(None)
                yield {"field": part["field"][kept], "id": part["id"][kept], "weight": weight[kept]}

    return {group: ServingTable.build(parts(group), widths[group], dtype) for group in widths}
