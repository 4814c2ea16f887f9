"""Write a model and its optimizers."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.shards import count_shards
from manyhot.checkpoint.store import RankParts, write_checkpoint
from manyhot.nn.parameter import named_tables
from manyhot.nn.store import tables_left_out
from manyhot.nn.supervision import check_not_apart
from manyhot.nn.table import EmbeddingTable
from manyhot.ranks import SINGLE_PROCESS
from manyhot.saving.encoding import encode
from manyhot.saving.members import (
    KIND,
    check_held,
    holders,
    meet_ranks,
    parameter_names,
    plain_model,
    ranks_of,
)
from manyhot.torch_internals import module_versions


def save(path: str | os.PathLike[str], model: nn.Module, *optimizers: Any, **values: Any) -> None:
    """Write a model and its optimizers to the folder `path`, replacing an earlier checkpoint.

    A failure or a kill at any moment leaves the old checkpoint or the new one. Anything with a
    `state_dict`, such as a scheduler or a GradScaler, may be passed among the optimizers.
    Keywords, such as `epoch=3`, are kept as they are, and `load` gives them back as its `values`.

    For a sharded model every rank calls this, with a folder that all of them share. Each writes
    its own rows, and rank 0 the rest.
    """
    for name, table in named_tables(plain_model(model)).items():
        check_not_apart(name, table.store)
    with packed(model, *optimizers, values=values) as (state, groups):
        write_checkpoint(Path(path), state, groups, replace=True, ranks=ranks_of(model))


@contextlib.contextmanager
def packed(
    model: nn.Module, *optimizers: Any, values: Mapping[str, Any] | None = None
) -> Iterator[tuple[dict[str, Any], dict[str, Iterable[Part]]]]:
    """What `write_checkpoint` takes. The tables stay locked, since the groups read them lazily."""
    model = plain_model(model)
    tables = named_tables(model)
    check_held(tables, optimizers)
    meet_ranks(ranks_of(model), "mh.save")
    arrays: dict[str, Array] = {}
    with tables_left_out():
        weights = model.state_dict()
        others = [optimizer.state_dict() for optimizer in optimizers]
    state: dict[str, Any] = {
        "kind": KIND,
        "model": encode(weights, arrays, "model"),
        "versions": encode(module_versions(weights), arrays, "versions"),
        "optimizers": encode(others, arrays, "optimizers"),
        "classes": [type(optimizer).__name__ for optimizer in optimizers],
        "parameters": [parameter_names(model, optimizer) for optimizer in optimizers],
        "values": encode(values or {}, arrays, "values"),
        "tables": {},
    }
    groups: dict[str, Iterable[Part]] = {"dense": [arrays]}
    with contextlib.ExitStack() as locks:
        for name, table in tables.items():
            locks.enter_context(table.store.lock)
            state["tables"][name], groups[f"table {name}"] = _pack_table(table, optimizers)
        yield state, groups


def _pack_table(
    table: EmbeddingTable, optimizers: Sequence[Any]
) -> tuple[dict[str, Any], Iterable[Part]]:
    store = table.store
    saved_names = {"weight": "weight"}
    for number, optimizer, states in holders(table, optimizers):
        for name, column in store.optimizer_columns.held(store.core, optimizer, states).items():
            saved_names[column] = f"{number}.{name}"
    state: dict[str, Any] = dict(store.header())
    state["dim"] = table.dim
    state["features"] = list(table.features)
    state["columns"] = list(saved_names.values())
    state["shards"] = count_shards(store.core, store.ranks)
    parts = (
        {saved_names.get(key, key): array for key, array in part.items()}
        for part in store.core.parts(saved_names)
    )
    return state, parts if store.ranks is SINGLE_PROCESS else RankParts(parts)
