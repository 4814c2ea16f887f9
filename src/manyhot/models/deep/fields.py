"""Carry a saved network over to other fields.

What a new field's embedding meets starts as in a new network. Its IDs have no rows yet, so adding
a field changes no prediction.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.errors import InputError
from manyhot.models.deep.learner import DeepLearner
from manyhot.models.deep.optimizers import WideRates
from manyhot.models.deep.scorer import TABLE_GROUPS, pair_scale
from manyhot.models.fields import DROPPED, FieldChange, one_shard
from manyhot.models.kinds import saved_kind
from manyhot.models.learner import Setup
from manyhot.models.saved import DENSE, SavedModel
from manyhot.models.storage import ReplacedParts
from manyhot.nn.store import tables_left_out

# The tensors that have a run of numbers for each field, and the axis of those runs.
_FIELD_AXES = {
    r"apart": 0,
    r"head\.layers\.0\.weight": 1,
    r"crosses\.\d+\.down\.weight": 1,
    r"crosses\.\d+\.up\.(weight|bias)": 0,
}
# DIN's items are the same in whichever field they stand.
_LAYERS_BY_FIELD = ("wide", "embeddings")


def with_fields(saved: SavedModel, change: FieldChange) -> SavedModel:
    """The networks are built without their tables' rows, which only pass through."""
    state = saved.state
    old = saved_kind(state.kind).load_learner(
        Setup(state.schema, state.settings), _without_rows(saved)
    )
    assert isinstance(old, DeepLearner)
    setup = Setup(change.schema, state.settings)
    new = type(old)(setup, _shape(old, change), WideRates())
    _copy_dense(old, new, change)
    new.stand_ins = old.stand_ins.carried(change)
    with new.packed() as packed:
        replaced = {
            group: dict(part) for group in ("torch", DENSE) for part in packed.groups[group]
        }

    tables = dict(state.learner["torch"]["tables"])
    by_field = [layer for layer in _LAYERS_BY_FIELD if f"{layer}.table" in tables]
    for name in (f"{layer}.table" for layer in by_field):
        shards = one_shard(tables[name]["shards"])
        tables[name] = tables[name] | {"num_fields": change.fields, "shards": shards}
    learner = state.learner | {
        "shape": new.shape,
        "torch": packed.state["torch"] | {"tables": tables},
    }
    groups = [TABLE_GROUPS[layer] for layer in by_field]
    source = change.parts(saved.source, groups, replaced)
    return SavedModel(replace(state, schema=change.schema, learner=learner), source)


def _shape(old: DeepLearner, change: FieldChange) -> dict[str, Any]:
    shape = old.shape | {"fields": change.fields}
    for name in shape.keys() & {"history", "item"}:
        shape[name] = int(change.numbers[shape[name]])
        if shape[name] == DROPPED:
            column = old.setup.schema.names[old.shape[name]]
            raise InputError(f"--drop cannot take {column!r}, which is the {name} of din")
    if "mixed" in shape:
        columns = enumerate(change.schema.columns)
        shape["mixed"] = [field for field, column in columns if column.role == "weighted"]
        shape["pair_scale"] = pair_scale(old.shape["fields"], old.shape.get("pair_scale"))
    if old.setup.settings.hashed_weights:
        salts = np.array(old.shape.get("salts") or range(old.shape["fields"]))
        unused = salts.max() + 1 + np.arange(change.fields)
        shape["salts"] = change.carried(salts, unused).tolist()
    return shape


def _copy_dense(old: DeepLearner, new: DeepLearner, change: FieldChange) -> None:
    """All but the tables, with the optimizers' settings and state."""
    with tables_left_out():
        weights, fresh = old.module.state_dict(), new.module.state_dict()
        for name, tensor in weights.items():
            weights[name] = _carried(name, tensor, fresh[name], change)
        new.module.load_state_dict(weights)
        new.optimizers.wide.load_state_dict(old.optimizers.wide.state_dict())
        new.optimizers.embeddings.load_state_dict(old.optimizers.embeddings.state_dict())
    for name, parameter in new.module.named_parameters():
        moments = old.optimizers.network.state.get(old.module.get_parameter(name), {})
        for key in moments.keys() - {"step"}:
            # Adam's first steps on a new field are then of the usual size.
            usual = moments[key].mean() if key == "exp_avg_sq" else 0.0
            moments[key] = _carried(name, moments[key], torch.zeros_like(parameter) + usual, change)
        if moments:
            # One count stands for all rows, however many there are now.
            moments["step"] = moments["step"].max()
    new.optimizers.network.load_state_dict(old.optimizers.network.state_dict())


def _carried(name: str, old: Tensor, fresh: Tensor, change: FieldChange) -> Tensor:
    for pattern, axis in _FIELD_AXES.items():
        if re.fullmatch(pattern, name):
            return torch.from_numpy(change.carried(old.numpy(), fresh.numpy(), axis))
    return old


def _without_rows(saved: SavedModel) -> SavedModel:
    learner = saved.state.learner
    headers: Mapping[str, Any] = learner["torch"]["tables"]
    tables = {name: header | {"shards": [[0, 0]]} for name, header in headers.items()}
    emptied = learner | {"torch": learner["torch"] | {"tables": tables}}
    no_rows = ReplacedParts(saved.source, {group: lambda _: () for group in TABLE_GROUPS.values()})
    return SavedModel(replace(saved.state, learner=emptied), no_rows)
