"""What takes part in a save or a load: a model's tables and ranks, and what its optimizers hold."""

import itertools
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from manyhot.nn.parameter import named_tables
from manyhot.nn.table import EmbeddingTable
from manyhot.optim.optimizer import Optimizer
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.state import State
from manyhot.torch_internals import uncompiled

# What a checkpoint of `mh.save` calls itself.
KIND = "torch module"
# A rank that has waited this long for the others says which are absent.
_SECONDS_OF_PATIENCE = 10.0


def plain_model(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    return uncompiled(model)


def ranks_of(model: nn.Module) -> Ranks:
    """The processes that must save and load this model together."""
    for table in named_tables(plain_model(model)).values():
        if table.store.ranks is not SINGLE_PROCESS:
            return table.store.ranks
    return SINGLE_PROCESS


def meet_ranks(ranks: Ranks, call: str) -> None:
    """Wait for all ranks. An exchange cannot tell who is absent, so each also signs in a store."""
    if ranks.size == 1:
        return
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    meeting = store.add(f"manyhot/meetings/{ranks.rank}", 1)

    def warn() -> None:
        counts = [store.add(f"manyhot/meetings/{rank}", 0) for rank in range(ranks.size)]
        if absent := [rank for rank, count in enumerate(counts) if count < meeting]:
            warnings.warn(
                f"rank {ranks.rank} has waited {_SECONDS_OF_PATIENCE:g} s in {call} for the ranks "
                f"{absent}. Each has its own rows of a sharded table, so every rank must call it",
                stacklevel=1,
            )

    timer = threading.Timer(_SECONDS_OF_PATIENCE, warn)
    timer.start()
    try:
        ranks.announce(call, np.zeros(ranks.size, np.int64))
    finally:
        timer.cancel()


def holders(
    table: EmbeddingTable, optimizers: Sequence[Any]
) -> Iterator[tuple[int, Optimizer, dict[str, State]]]:
    """The optimizers that hold the table, each with its number and its states."""
    for number, optimizer in enumerate(optimizers):
        if isinstance(optimizer, Optimizer):
            for parameter, group in optimizer.tables():
                if parameter.table is table:
                    yield number, optimizer, optimizer.states(group)


def check_held(tables: Mapping[str, EmbeddingTable], optimizers: Sequence[Any]) -> None:
    known = set(tables.values())
    for optimizer in optimizers:
        if not hasattr(optimizer, "state_dict"):
            raise TypeError(
                f"a {type(optimizer).__name__} has no state_dict; pass each optimizer, and give "
                "mh.save plain values as keywords, such as epoch=3"
            )
        held = optimizer.tables() if isinstance(optimizer, Optimizer) else ()
        others = named_tables(optimizer).values() if isinstance(optimizer, nn.Module) else ()
        if not known.issuperset([*(parameter.table for parameter, _ in held), *others]):
            raise ValueError(
                f"the {type(optimizer).__name__} holds a table that is not in the model; "
                "gather all modules in one, such as an nn.ModuleList"
            )


def parameter_names(model: nn.Module, optimizer: Any) -> list[list[str]] | None:
    """The names in each of an optimizer's groups. Parameters outside the model are numbered."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return None
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    outsiders = itertools.count()
    return [
        [names.get(id(parameter)) or f"#{next(outsiders)}" for parameter in group["params"]]
        for group in optimizer.param_groups
    ]
