"""A model and its optimizers as a checkpoint's state and groups of arrays, and back.

Tables pass through in parts of bounded size.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.shards import count_shards, restore_share
from manyhot.checkpoint.store import Checkpoint, Shard
from manyhot.errors import CheckpointError
from manyhot.nn.parameter import named_tables
from manyhot.nn.table import EmbeddingTable, tables_left_out
from manyhot.optim.optimizer import Optimizer
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.saving.tree import decode, encode
from manyhot.table.cpu.table import Table
from manyhot.table.state import State
from manyhot.torch_internals import module_versions, set_module_versions, uncompiled

_KIND = "torch module"
_KEYS = ("id", "field", "count", "step", "weight")


def ranks_of(model: nn.Module) -> Ranks:
    """The processes that must save and load this model together."""
    teams = (table.placement.ranks for table in named_tables(_uncompiled(model)).values())
    return next((ranks for ranks in teams if ranks is not SINGLE_PROCESS), SINGLE_PROCESS)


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
        "model": encode(weights, arrays, "model"),
        "versions": encode(module_versions(weights), arrays, "versions"),
        "optimizers": encode(others, arrays, "optimizers"),
        "classes": [type(optimizer).__name__ for optimizer in optimizers],
        "tables": {},
    }
    groups: dict[str, Iterable[Part]] = {"dense": [arrays]}
    with contextlib.ExitStack() as locks:
        for name, table in tables.items():
            locks.enter_context(table.lock)
            state["tables"][name], groups[f"table {name}"] = _pack_table(table, optimizers)
        yield state, groups


def unpack(checkpoint: Checkpoint, model: nn.Module, *optimizers: Any) -> None:
    """Load all of a checkpoint on all ranks, or raise and change nothing on any."""
    model = _uncompiled(model)
    tables, state = named_tables(model), checkpoint.state
    _check_held(tables, optimizers)
    weights: OrderedDict[str, Any] = OrderedDict()
    cores: list[Table] = []

    def read() -> None:
        if state.get("kind") != _KIND:
            raise CheckpointError(f"{checkpoint.directory} was not written by mh.save")
        (arrays,) = checkpoint.parts("dense")
        weights.update(decode(state["model"], arrays))
        set_module_versions(weights, decode(state["versions"], arrays))
        _check_fit(state, weights, model, tables, optimizers)
        for optimizer, saved in zip(optimizers, decode(state["optimizers"], arrays), strict=False):
            optimizer.load_state_dict(saved)
        cores.extend(_read_table(checkpoint, name, x, optimizers) for name, x in tables.items())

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
        model.load_state_dict(weights)
    for table, core in zip(tables.values(), cores, strict=True):
        table.states.forget_early()
        table.replace_core(core)


def _pack_table(
    table: EmbeddingTable, optimizers: Sequence[Any]
) -> tuple[dict[str, Any], Iterable[Part]]:
    saved_names = {"weight": "weight"}
    for number, optimizer, states in _holders(table, optimizers):
        table.states.settle(table.core, optimizer)
        if table.states.has_state(table.core, optimizer):
            columns = table.states.claim(table.core, optimizer, states)
            saved_names |= {column: f"{number}.{x}" for x, column in columns.items()}
    ranks, parts = table.placement.ranks, _renamed(table.core.parts(saved_names), saved_names)
    layout = {"dim": table.dim, "columns": list(saved_names.values())}
    state = table.clock() | layout | {"shards": count_shards(table.core, ranks)}
    return state, parts if ranks is SINGLE_PROCESS else Shard(parts)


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
    core = table.blank(saved)
    names: dict[str, str] = {}
    for number, optimizer, states in _holders(table, optimizers):
        if any(column.startswith(f"{number}.") for column in saved["columns"]):
            columns = table.states.claim(core, optimizer, states)
            names |= {f"{number}.{x}": column for x, column in columns.items()}
    if lacking := names.keys() - set(saved["columns"]):
        raise ValueError(f"{name} lacks the state {', '.join(sorted(lacking))}")
    kept = {key: key for key in _KEYS} | names
    restore_share(checkpoint, f"table {name}", saved["shards"], core, table.placement.ranks, kept)
    return core


def _holders(
    table: EmbeddingTable, optimizers: Sequence[Any]
) -> Iterator[tuple[int, Optimizer, dict[str, State]]]:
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
    """`torch.compile` wraps a model, which would change every saved name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    return uncompiled(model)


def _renamed(
    parts: Iterator[dict[str, Array]], names: Mapping[str, str]
) -> Iterator[dict[str, Array]]:
    for part in parts:
        yield {names.get(key, key): array for key, array in part.items()}
