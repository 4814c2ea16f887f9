"""Which tables and parameters belong to a model and to each of its optimizers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from manyhot.nn.parameter import named_tables
from manyhot.nn.table import EmbeddingTable
from manyhot.optim.optimizer import Optimizer
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.state import State
from manyhot.torch_internals import uncompiled

# What a checkpoint of `mh.save` calls itself.
KIND = "torch module"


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
