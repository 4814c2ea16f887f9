"""`mh.save` and `mh.load`: a model and its optimizers in one atomic checkpoint.

Tables pass through in parts of bounded size. All else becomes JSON and arrays, so that loading
runs no code.
"""

import contextlib
import math
import os
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.shards import count_shards, restore_share
from manyhot.checkpoint.store import Checkpoint, Shard, read_checkpoint, write_checkpoint
from manyhot.errors import CheckpointError
from manyhot.nn.dtensor import gathered, spread_like
from manyhot.nn.parameter import named_tables
from manyhot.nn.replication import check_not_apart
from manyhot.nn.store import completed, tables_left_out
from manyhot.nn.table import EmbeddingTable
from manyhot.optim.optimizer import Optimizer
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.base import KEYS
from manyhot.table.cpu.table import Table
from manyhot.table.state import State
from manyhot.torch_internals import module_versions, set_module_versions, uncompiled

_KIND = "torch module"
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_PLAIN = (torch.float16, torch.float32, torch.float64, torch.bool, torch.int8, *_BITS.values())


def save(path: str | os.PathLike[str], model: nn.Module, *optimizers: Any) -> None:
    """Write a model and its optimizers to the folder `path`, replacing an earlier checkpoint.

    A failure or a kill at any moment leaves the old checkpoint or the new one. Anything with a
    `state_dict`, such as a scheduler or a GradScaler, may be passed among the optimizers.

    For a sharded model every rank calls this, with a folder that all of them share. Each writes
    its own rows, and rank 0 the rest.
    """
    for name, table in named_tables(_uncompiled(model)).items():
        check_not_apart(name, table.store)
    with packed(model, *optimizers) as (state, groups):
        write_checkpoint(Path(path), state, groups, replace=True, ranks=_ranks_of(model))


def load(path: str | os.PathLike[str], model: nn.Module, *optimizers: Any) -> None:
    """Read what `save` wrote into a model built the same way, and into its optimizers.

    Pass the optimizers in the order of the save. Leave them out to load the weights alone.
    A checkpoint that is damaged or does not fit raises ValueError and changes nothing.

    For a sharded model every rank calls this, whatever the number of ranks that saved.
    """
    with read_checkpoint(Path(path), _ranks_of(model)) as checkpoint:
        unpack(checkpoint, model, *optimizers)


def _ranks_of(model: nn.Module) -> Ranks:
    """The processes that must save and load this model together."""
    for table in named_tables(_uncompiled(model)).values():
        if table.store.ranks is not SINGLE_PROCESS:
            return table.store.ranks
    return SINGLE_PROCESS


@contextlib.contextmanager
def packed(
    model: nn.Module, *optimizers: Any
) -> Iterator[tuple[dict[str, Any], dict[str, Iterable[Part]]]]:
    """What `write_checkpoint` takes. The tables stay locked, since the groups read them lazily."""
    model = _uncompiled(model)
    tables = named_tables(model)
    _check_held(tables, optimizers)
    arrays: dict[str, Array] = {}
    with tables_left_out():
        weights = model.state_dict()
        others = [optimizer.state_dict() for optimizer in optimizers]
    state: dict[str, Any] = {
        "kind": _KIND,
        "model": _encode(weights, arrays, "model"),
        "versions": _encode(module_versions(weights), arrays, "versions"),
        "optimizers": _encode(others, arrays, "optimizers"),
        "classes": [type(optimizer).__name__ for optimizer in optimizers],
        "tables": {},
    }
    groups: dict[str, Iterable[Part]] = {"dense": [arrays]}
    with contextlib.ExitStack() as locks:
        for name, table in tables.items():
            locks.enter_context(table.store.lock)
            state["tables"][name], groups[f"table {name}"] = _pack_table(table, optimizers)
        yield state, groups


def unpack(checkpoint: Checkpoint, model: nn.Module, *optimizers: Any) -> None:
    """Load all of a checkpoint on all ranks, or raise and change nothing on any."""
    model = _uncompiled(model)
    tables = named_tables(model)
    state = checkpoint.state
    _check_held(tables, optimizers)
    weights: OrderedDict[str, Any] = OrderedDict()
    cores: list[Table] = []

    def read() -> None:
        if state.get("kind") != _KIND:
            raise CheckpointError(f"{checkpoint.directory} was not written by mh.save")
        (arrays,) = checkpoint.parts("dense")
        weights.update(_decode(state["model"], arrays))
        set_module_versions(weights, _decode(state["versions"], arrays))
        _check_fit(state, weights, model, tables, optimizers)
        for optimizer, saved in zip(optimizers, _decode(state["optimizers"], arrays), strict=False):
            optimizer.load_state_dict(_spread_state(saved, optimizer))
        cores.extend(_read_table(checkpoint, name, x, optimizers) for name, x in tables.items())

    with tables_left_out():
        before = [optimizer.state_dict() for optimizer in optimizers]
        try:
            _ranks_of(model).run_on_all("the end of a load", read, CheckpointError)
        except BaseException as error:
            for optimizer, saved in zip(optimizers, before, strict=True):
                optimizer.load_state_dict(saved)
            if type(error) is ValueError:
                raise CheckpointError(f"{checkpoint.directory} does not fit: {error}") from None
            raise
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in weights:
                weights[name] = spread_like(weights[name], parameter)
        model.load_state_dict(weights)
    for (name, table), core in zip(tables.items(), cores, strict=True):
        with table.store.lock:
            table.store.load(core, completed(state["tables"][name]), optimizers)


def _spread_state(saved: Any, optimizer: Any) -> Any:
    """An optimizer's saved state, cut up as FSDP2 has cut its parameters."""
    if isinstance(optimizer, torch.optim.Optimizer):
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        for key, parameter in zip(keys, parameters, strict=False):
            for name, value in saved["state"].get(key, {}).items():
                saved["state"][key][name] = spread_like(value, parameter)
    return saved


def _pack_table(
    table: EmbeddingTable, optimizers: Sequence[Any]
) -> tuple[dict[str, Any], Iterable[Part]]:
    store = table.store
    saved_names = {"weight": "weight"}
    for number, optimizer, states in _holders(table, optimizers):
        for name, column in store.state_columns(optimizer, states).items():
            saved_names[column] = f"{number}.{name}"
    state: dict[str, Any] = dict(store.header())
    state["dim"] = table.dim
    state["columns"] = list(saved_names.values())
    state["shards"] = count_shards(store.core, store.ranks)
    parts = _renamed(store.core.parts(saved_names), saved_names)
    return state, parts if store.ranks is SINGLE_PROCESS else Shard(parts)


def _check_fit(
    state: Mapping[str, Any],
    weights: Mapping[str, Any],
    model: nn.Module,
    tables: Mapping[str, EmbeddingTable],
    optimizers: Sequence[Any],
) -> None:
    classes = [type(optimizer).__name__ for optimizer in optimizers]
    if classes != state["classes"][: len(classes)]:
        raise ValueError(f"it has the optimizers {state['classes']}, not {classes}")
    present = model.state_dict()
    if differing := (weights.keys() ^ present.keys()) | (state["tables"].keys() ^ tables.keys()):
        raise ValueError(f"only one of it and the model has {', '.join(sorted(differing))}")
    # A module's extra state may change its shape, and a lazy parameter has none yet.
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name in tensors.keys() & weights.keys():
        tensor: Tensor = tensors[name]
        if not nn.parameter.is_lazy(tensor) and weights[name].shape != tensor.shape:
            raise ValueError(f"{name} has {weights[name].shape}, not {tensor.shape}")


def _read_table(
    checkpoint: Checkpoint, name: str, table: EmbeddingTable, optimizers: Sequence[Any]
) -> Table:
    saved = checkpoint.state["tables"][name]
    if saved["dim"] != table.dim:
        raise ValueError(f"the rows of {name} have width {saved['dim']}, not {table.dim}")
    core = table.store.blank(completed(saved))
    names: dict[str, str] = {}
    for number, optimizer, states in _holders(table, optimizers):
        if any(column.startswith(f"{number}.") for column in saved["columns"]):
            columns = table.store.add_state_columns(core, optimizer, states)
            names |= {f"{number}.{x}": column for x, column in columns.items()}
    if lacking := names.keys() - set(saved["columns"]):
        raise ValueError(f"{name} lacks the state {', '.join(sorted(lacking))}")
    kept = {key: key for key in (*KEYS, "weight")} | names
    restore_share(checkpoint, f"table {name}", saved["shards"], core, table.store.ranks, kept)
    return core


def _holders(
    table: EmbeddingTable, optimizers: Sequence[Any]
) -> Iterator[tuple[int, Optimizer, dict[str, State]]]:
    """The optimizers that hold the table, each with its number and its states."""
    for number, optimizer in enumerate(optimizers):
        if isinstance(optimizer, Optimizer):
            for parameter, group in optimizer.tables():
                if parameter.table is table:
                    yield number, optimizer, optimizer.states(group)


def _check_held(tables: Mapping[str, EmbeddingTable], optimizers: Sequence[Any]) -> None:
    known = set(tables.values())
    for optimizer in optimizers:
        if not hasattr(optimizer, "state_dict"):
            raise TypeError(f"a {type(optimizer).__name__} has no state_dict; pass each optimizer")
        held = optimizer.tables() if isinstance(optimizer, Optimizer) else ()
        others = named_tables(optimizer).values() if isinstance(optimizer, nn.Module) else ()
        if not known.issuperset([*(parameter.table for parameter, _ in held), *others]):
            raise ValueError(
                f"the {type(optimizer).__name__} holds a table that is not in the model; "
                "gather all modules in one, such as an nn.ModuleList"
            )


def _uncompiled(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    return uncompiled(model)


def _renamed(
    parts: Iterator[dict[str, Array]], names: Mapping[str, str]
) -> Iterator[dict[str, Array]]:
    for part in parts:
        yield {names.get(key, key): array for key, array in part.items()}


def _encode(value: Any, arrays: dict[str, Array], path: str) -> Any:
    """JSON for `value`. Its tensors are added to `arrays`, under their paths."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            layout = str(value.layout).removeprefix("torch.")
            return {"sparse": [layout, _encode_sparse(value, arrays, path)]}
        name = path if path not in arrays else f"{path}#{len(arrays)}"
        tensor = gathered(value.detach()).cpu()
        if tensor.dtype not in _PLAIN:
            # NumPy lacks bfloat16 and its like, so their bits are stored.
            tensor = tensor.contiguous().view(-1).view(_BITS[tensor.itemsize])
        arrays[name] = tensor.numpy()
        return {"tensor": [name, str(value.dtype).removeprefix("torch."), list(value.shape)]}
    if isinstance(value, Mapping):
        items = [
            [_encode(key, arrays, path), _encode(item, arrays, f"{path}/{key}")]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [_encode(item, arrays, f"{path}/{i}") for i, item in enumerate(value)]}
    raise TypeError(
        f"cannot save {path}, a {type(value).__name__}, without pickle; a state_dict may hold "
        "tensors, numbers, strings, None, and lists, tuples, sets and dicts of them"
    )


def _decode(encoded: Any, arrays: Mapping[str, Array]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind == "float":
        return float(content)
    if kind == "tensor":
        name, dtype, shape = content
        return torch.from_numpy(arrays[name]).view(getattr(torch, dtype)).reshape(shape)
    if kind == "sparse":
        layout, parts = content
        tensor = torch.sparse_coo_tensor(*_decode(parts, arrays), check_invariants=True).coalesce()
        return tensor.to_sparse(layout=getattr(torch, layout))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decode(item, arrays) for item in content)
    items = {_decode(key, arrays): _decode(item, arrays) for key, item in content}
    return Counter(items) if kind == "counter" else items


def _encode_sparse(tensor: Tensor, arrays: dict[str, Array], path: str) -> Any:
    entries = tensor.detach().to_sparse().coalesce()
    return _encode((entries.indices(), entries.values(), tuple(entries.shape)), arrays, path)
