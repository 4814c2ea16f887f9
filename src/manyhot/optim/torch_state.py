"""Read the state that torch's optimizers save, as well as manyhot's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.nn.table import EmbeddingTable
from manyhot.nn.view import saved_array
from manyhot.optim.dense import state_shape
from manyhot.table.state import State


def dense_state(
    parameter: Tensor, saved: Mapping[str, Any], states: Mapping[str, State]
) -> dict[str, Any]:
    """A dense parameter's saved state, with a count of steps for each row where torch has one."""
    return _with_row_steps(saved, states, state_shape(parameter, State(per_row=True)))


def table_state(
    table: EmbeddingTable, saved: Mapping[str, Any], states: Mapping[str, State]
) -> dict[str, Array]:
    """A table's saved state, by ID. Row i of the state of an `nn.Embedding` is that of ID i."""
    matrices = [x for x in saved.values() if isinstance(x, Tensor) and x.dim() == 2]
    if "row_ids" not in saved and matrices:
        ids = np.arange(len(matrices[0]))
        fields = np.zeros(len(ids), np.int32)
        if len(table) != len(ids) or (table.store.core.find(fields, ids) < 0).any():
            raise ValueError(
                f"the saved state is that of an nn.Embedding of {len(ids):,} rows, so the table "
                "must have just the IDs from 0 on, as from_pretrained(weight) makes them"
            )
        saved = _with_row_steps(saved, states, (len(ids), 1))
        saved = {**saved, "row_ids": ids, "row_fields": fields}
    return {name: saved_array(name, value) for name, value in saved.items() if value is not None}


def _with_row_steps(
    saved: Mapping[str, Any], states: Mapping[str, State], shape: tuple[int, ...]
) -> dict[str, Any]:
    state = {name: value for name, value in saved.items() if value is not None}
    # Torch's SGD counts no steps: a buffer shows that the first is over.
    steps = state.get("step", 1 if "momentum_buffer" in state else None)
    if steps is not None and getattr(steps, "ndim", 0) == 0:
        state.pop("step", None)
        if "step" in states:
            state["step"] = torch.full(shape, float(steps), device="cpu")
    return state
