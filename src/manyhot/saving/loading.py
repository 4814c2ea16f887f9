"""Read a checkpoint into a model and its optimizers."""

import os
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from manyhot.checkpoint.shards import restore_share
from manyhot.checkpoint.store import Checkpoint, read_checkpoint
from manyhot.errors import CheckpointError
from manyhot.nn.dtensor import spread_like
from manyhot.nn.parameter import named_tables
from manyhot.nn.store import completed, tables_left_out
from manyhot.nn.table import EmbeddingTable, field_of
from manyhot.saving.encoding import decode
from manyhot.saving.matching import Unmatched, match_model, match_optimizer, table_entries
from manyhot.saving.members import KIND, check_held, holders, parameter_names, plain_model, ranks_of
from manyhot.table.base import KEYS, BaseTable, keys_of
from manyhot.table.cpu.table import Table
from manyhot.torch_internals import set_module_versions


def load(
    path: str | os.PathLike[str], model: nn.Module, *optimizers: Any, strict: bool = True
) -> Unmatched:
    """Read what `save` wrote into a model built the same way, and into its optimizers.

    Pass the optimizers in the order of the save. Leave them out to load the weights alone.
    A checkpoint that is damaged or does not fit raises ValueError and changes nothing.

    Unless `strict`, whatever matches by name and shape loads, with its optimizer state, and the
    rest of the model stays as it is. The result names what did not match.

    For a sharded model every rank calls this, whatever the number of ranks that saved.
    """
    with read_checkpoint(Path(path), ranks_of(model)) as checkpoint:
        return unpack(checkpoint, model, *optimizers, strict=strict)


def unpack(
    checkpoint: Checkpoint, model: nn.Module, *optimizers: Any, strict: bool = True
) -> Unmatched:
    """Load a checkpoint on all ranks, or raise and change nothing on any."""
    model = plain_model(model)
    tables = named_tables(model)
    state = checkpoint.state
    check_held(tables, optimizers)
    weights: OrderedDict[str, Any] = OrderedDict()
    unmatched = Unmatched([], [])
    cores: dict[str, Table] = {}

    def read() -> None:
        nonlocal unmatched
        if state.get("kind") != KIND:
            raise CheckpointError(f"{checkpoint.directory} was not written by mh.save")
        classes = [type(optimizer).__name__ for optimizer in optimizers]
        if classes != state["classes"][: len(classes)]:
            raise ValueError(f"it has the optimizers {state['classes']}, not {classes}")
        (arrays,) = checkpoint.parts("dense")
        weights.update(decode(state["model"], arrays))
        set_module_versions(weights, decode(state["versions"], arrays))
        unmatched = match_model(state["tables"], weights, model, tables, strict=strict)
        for number, saved in enumerate(decode(state["optimizers"], arrays)[: len(optimizers)]):
            saved = _by_name(state, number, saved, model, optimizers[number], unmatched, strict)
            optimizers[number].load_state_dict(_spread_state(saved, optimizers[number]))
        for name, table in tables.items():
            entries = table_entries(name, table.dim, table.fields or 1, table.features)
            if entries.keys() - unmatched.missing_keys:
                cores[name] = _read_table(checkpoint, name, table, optimizers)

    with tables_left_out():
        before = [optimizer.state_dict() for optimizer in optimizers]
        try:
            ranks_of(model).run_on_all("the end of a load", read, CheckpointError)
        except BaseException as error:
            for optimizer, saved in zip(optimizers, before, strict=True):
                optimizer.load_state_dict(saved)
            if type(error) is ValueError:
                raise CheckpointError(f"{checkpoint.directory} does not fit: {error}") from None
            raise
        for name in unmatched.unexpected_keys:
            weights.pop(name, None)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in weights:
                weights[name] = spread_like(weights[name], parameter)
        model.load_state_dict(weights, strict=strict)
    for name, core in cores.items():
        store = tables[name].store
        with store.lock:
            store.load(core, completed(state["tables"][name]), optimizers)
    return unmatched


def _by_name(
    state: Mapping[str, Any],
    number: int,
    saved: Any,
    model: nn.Module,
    optimizer: Any,
    unmatched: Unmatched,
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
    checkpoint: Checkpoint, name: str, table: EmbeddingTable, optimizers: Sequence[Any]
) -> Table:
    saved = checkpoint.state["tables"][name]
    store = table.store
    core = store.blank(completed(saved) | {"num_fields": len(store.fields)})
    names: dict[str, str] = {}
    for number, optimizer, states in holders(table, optimizers):
        if any(column.startswith(f"{number}.") for column in saved["columns"]):
            columns = store.add_state_columns(core, optimizer, states)
            names |= {f"{number}.{x}": column for x, column in columns.items()}
    if lacking := names.keys() - set(saved["columns"]):
        raise ValueError(f"{name} lacks the state {', '.join(sorted(lacking))}")
    kept = {key: key for key in (*KEYS, "weight")} | names
    features = set(saved.get("features", ()))
    fields = store.fields if features - set(table.features) else None
    restore_share(checkpoint, f"table {name}", saved["shards"], core, store.ranks, kept, fields)
    with store.lock:
        _keep_fields(store.core, core, [field_of(x) for x in table.features if x not in features])
    return core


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
