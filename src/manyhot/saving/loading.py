"""Read a checkpoint into a model and its optimizers."""

import copy
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from manyhot.arrays import Array
from manyhot.checkpoint.shards import restore_share
from manyhot.checkpoint.store import Checkpoint, PartSource, read_checkpoint
from manyhot.errors import CheckpointError
from manyhot.nn.dtensor import spread_like
from manyhot.nn.parameter import named_tables
from manyhot.nn.store import completed, tables_left_out
from manyhot.nn.table import EmbeddingTable, field_of
from manyhot.saving.encoding import decode
from manyhot.saving.matching import Loaded, match_model, match_optimizer, table_entries
from manyhot.saving.members import (
    KIND,
    check_held,
    holders,
    meet_ranks,
    parameter_names,
    plain_model,
    ranks_of,
)
from manyhot.saving.renaming import Renaming
from manyhot.table.base import KEYS, BaseTable, keys_of
from manyhot.table.cpu.table import Table
from manyhot.torch_internals import module_versions, set_module_versions


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    *optimizers: Any,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
) -> Loaded:
    """Read what `save` wrote into a model built the same way, and into its optimizers.

    Pass the optimizers in the order of the save. Leave them out to load the weights alone.
    A checkpoint that is damaged or does not fit raises ValueError and changes nothing.

    Unless `strict`, whatever matches by name and shape loads, with its optimizer state, and the
    rest of the model stays as it is. The result names what did not match, and has the `values`
    that were saved. `rename` changes the starts of saved names, as in `{"old.": "new."}`. The
    parts that wrappers such as DDP add to a name do not matter.

    For a sharded model every rank calls this, whatever the number of ranks that saved.
    """
    meet_ranks(ranks_of(model), "mh.load")
    if zipfile.is_zipfile(path):
        return _load_trainers_file(Path(path), plain_model(model), optimizers, strict, rename)
    with read_checkpoint(Path(path), ranks_of(model)) as checkpoint:
        return unpack(checkpoint, model, *optimizers, strict=strict, rename=rename)


def unpack(
    checkpoint: Checkpoint,
    model: nn.Module,
    *optimizers: Any,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
) -> Loaded:
    """Load a checkpoint on all ranks, or raise and change nothing on any."""
    model = plain_model(model)
    tables = named_tables(model)
    state = dict(checkpoint.state)
    check_held(tables, optimizers)
    weights: OrderedDict[str, Any] = OrderedDict()
    loaded = Loaded([], [])
    cores: dict[str, Table] = {}

    def read() -> None:
        nonlocal loaded
        if state.get("kind") != KIND:
            raise CheckpointError(f"{checkpoint.name} was not written by mh.save")
        classes = [type(optimizer).__name__ for optimizer in optimizers]
        if classes != state["classes"][: len(classes)]:
            raise ValueError(f"it has the optimizers {state['classes']}, not {classes}")
        (arrays,) = checkpoint.parts("dense")
        renaming = Renaming(rename)
        present = model.state_dict()
        weights.update(renaming.entries(decode(state["model"], arrays), present))
        versions = decode(state["versions"], arrays)
        set_module_versions(weights, renaming.modules(versions, module_versions(present)))
        state["tables"] = renaming.tables(state["tables"], tables)
        renaming.check_all_used()
        loaded = match_model(state["tables"], weights, model, tables, strict=strict)
        loaded.values = decode(state.get("values"), arrays) or {}
        for number, saved in enumerate(decode(state["optimizers"], arrays)[: len(optimizers)]):
            optimizer = optimizers[number]
            saved = _by_name(state, number, saved, model, optimizer, renaming, loaded, strict)
            optimizer.load_state_dict(_spread_state(saved, optimizer))
        for name, table in tables.items():
            entries = table_entries(name, table.dim, table.fields or 1, table.features)
            if entries.keys() - loaded.missing_keys:
                cores[name] = _read_table(checkpoint, state["tables"][name], table, optimizers)

    with tables_left_out():
        before = [optimizer.state_dict() for optimizer in optimizers]
        try:
            ranks_of(model).run_on_all("the end of a load", read, CheckpointError)
        except BaseException as error:
            for optimizer, saved in zip(optimizers, before, strict=True):
                optimizer.load_state_dict(saved)
            if type(error) is ValueError:
                raise CheckpointError(f"{checkpoint.name} does not fit: {error}") from None
            raise
        for name in loaded.unexpected_keys:
            weights.pop(name, None)
        for name, parameter in model.state_dict(keep_vars=True).items():
            if name in weights:
                weights[name] = spread_like(weights[name], parameter)
        model.load_state_dict(weights, strict=strict)
    for name, core in cores.items():
        store = tables[name].store
        with store.lock:
            store.load(core, completed(state["tables"][name]), optimizers)
    return loaded


def _load_trainers_file(
    path: Path,
    model: nn.Module,
    optimizers: Sequence[Any],
    strict: bool,
    rename: Mapping[str, str] | None,
) -> Loaded:
    """Load the file of state dicts that Lightning's Trainer writes on one device."""
    try:
        saved = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds pickled objects, and mh.load runs no code; if you trust the file, "
            "open it with torch.load(path, weights_only=False)"
        ) from None
    if not isinstance(saved, dict) or "pytorch-lightning_version" not in saved:
        raise CheckpointError(f"{path} was written neither by mh.save nor by Lightning")
    states = saved.get("optimizer_states", [])[: len(optimizers)]
    if rename or len(states) < len(optimizers):
        raise CheckpointError(f"{path} has {len(states)} optimizers, and takes no rename")
    # A state dict loads one entry after another, so one that does not fit leaves a mixture.
    members = model, *optimizers
    before = [copy.deepcopy(member.state_dict()) for member in members]
    try:
        loaded = Loaded(*model.load_state_dict(saved["state_dict"], strict=strict))
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        for member, state in zip(members, before, strict=True):
            member.load_state_dict(state)
        raise CheckpointError(f"{path} does not fit: {error}") from None
    loaded.values = {}
    return loaded


def _by_name(
    state: Mapping[str, Any],
    number: int,
    saved: Any,
    model: nn.Module,
    optimizer: Any,
    renaming: Renaming,
    unmatched: Loaded,
    strict: bool,
) -> Any:
    """An optimizer's saved state, arranged for the parameters that it has now."""
    names = parameter_names(model, optimizer)
    if names is None:
        return saved
    if "parameters" not in state:
        # Format version 1 has no names, and places hold only in a model that has not changed.
        if not any(unmatched):
            return saved
        unmatched.missing_keys.append(f"optimizers.{number}")
        return optimizer.state_dict()
    saved_names = state["parameters"][number]
    # Parameters outside the model have numbers, which stay.
    named = [name for group in saved_names for name in group if not name.startswith("#")]
    new_names = renaming.fitted(named, dict(model.named_parameters()))
    saved_names = [[new_names.get(name, name) for name in group] for group in saved_names]
    if strict and [*map(sorted, names)] != [*map(sorted, saved_names)]:
        raise ValueError("the saved optimizer has other groups of parameters")
    present = optimizer.state_dict()
    return match_optimizer(saved, saved_names, present, names, unmatched.missing_keys)


def _spread_state(saved: Any, optimizer: Any) -> Any:
    """An optimizer's saved state, cut up as FSDP2 has cut its parameters."""
    if isinstance(optimizer, torch.optim.Optimizer):
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        for key, parameter in zip(keys, parameters, strict=False):
            for name, value in saved["state"].get(key, {}).items():
                saved["state"][key][name] = spread_like(value, parameter)
    return saved


def _read_table(
    source: PartSource, saved: Mapping[str, Any], table: EmbeddingTable, optimizers: Sequence[Any]
) -> Table:
    name = saved["saved_name"]
    store = table.store
    core = store.blank(completed(saved) | {"num_fields": len(store.fields)})
    names: dict[str, str] = {}
    for number, optimizer, states in holders(table, optimizers):
        if any(column.startswith(f"{number}.") for column in saved["columns"]):
            columns = store.optimizer_columns.claim(core, optimizer, states)
            names |= {f"{number}.{x}": column for x, column in columns.items()}
    if lacking := names.keys() - set(saved["columns"]):
        raise ValueError(f"{name} lacks the state {', '.join(sorted(lacking))}")
    kept = {key: key for key in (*KEYS, "weight")} | names
    features = set(saved["features"])
    fields = store.fields if features - set(table.features) else None
    shards = saved["shards"]
    if saved["features"] != saved["saved_features"]:
        source = _WithNewFields(source, saved["saved_features"], saved["features"])
        shards = [np.sum(shards, 0).tolist()]
    restore_share(source, f"table {name}", shards, core, store.ranks, kept, fields)
    with store.lock:
        _keep_fields(store.core, core, [field_of(x) for x in table.features if x not in features])
    return core


@dataclass
class _WithNewFields:
    """A table whose features are renamed. That changes its IDs' owners, so it is all one shard."""

    whole: PartSource
    old_features: list[str]
    new_features: list[str]
    name: str = "renamed features"

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        for part in self.whole.parts(group):
            fields = part["field"].copy()
            for old, new in zip(self.old_features, self.new_features, strict=True):
                fields[part["field"] == field_of(old)] = field_of(new)
            yield part | {"field": fields}


def _keep_fields(old: BaseTable, new: Table, fields: Collection[int]) -> None:
    """Copy the IDs of these fields into a loaded table, as if it had just seen them."""
    for field in fields:
        rows = len(new) + old.size(field, admitted=True)
        new.reserve(rows, new.waiting + old.size(field, admitted=False))
        for admitted in (True, False):
            columns = old.columns.keys() & new.columns.keys() if admitted else ()
            for slots in old.slots(admitted=admitted, field=field):
                slots["step"] = new.step
                part = keys_of(slots) | {name: old.read(slots, name) for name in columns}
                new.restore(new.completed(part))
