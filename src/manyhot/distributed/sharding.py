"""`shard`: turn a model written for one process into one that all ranks hold together."""

from typing import Any, TypeVar

import torch
from torch import nn

from manyhot.distributed.ranks import all_ranks
from manyhot.distributed.replicas import Replicas, hide_tables_from_ddp
from manyhot.distributed.store import ShardedStore
from manyhot.nn.dtensor import is_dtensor
from manyhot.nn.parameter import named_tables
from manyhot.nn.table import EmbeddingTable

_SHARED_SETTINGS = (
    "dim",
    "fields",
    "features",
    "dtype",
    "entry",
    "max_rows",
    "padding_id",
    "init_std",
)

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, *, dense: bool = True, **ddp_options: Any) -> Model:
    """Spread the model's tables over all ranks, and average its gradients over them.

    Every rank calls this, after `torch.distributed.init_process_group` and before it makes its
    optimizers. The model is changed in place and returned. As with `DistributedDataParallel`,
    which gets the dense parameters and `ddp_options`, all ranks start from rank 0's weights, and
    `model.no_sync()` puts off the averaging of dense gradients.

    Without `dense`, only the tables are spread. FSDP2, DDP or a trainer must then take the rest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    if ddp_options and not dense:
        raise TypeError(f"with dense=False there is no DDP to take {', '.join(ddp_options)}")
    ranks = all_ranks()
    tables = named_tables(model)
    described = ranks.run_on_all("shard", lambda: _describe(model, tables, dense), RuntimeError)
    for rank, theirs in enumerate(described):
        if theirs != described[0]:
            raise ValueError(f"rank 0 has the tables {described[0]}, but rank {rank} has {theirs}")

    replicas = None
    if dense:
        replicas = Replicas(model, ddp_options)
        model.no_sync = replicas.no_sync  # type: ignore[assignment]
    else:
        hide_tables_from_ddp(model)
    if any(table.device.type != "cpu" for table in tables.values()):
        # Autograd would run each device's backward on a thread of its own. Their exchanges would
        # then come in another order on each rank.
        torch.autograd.set_multithreading_enabled(False)
    for name, table in tables.items():
        with table.store.lock:
            table.store = ShardedStore(table.store, ranks, name, replicas)
    return model


def _describe(model: nn.Module, tables: dict[str, EmbeddingTable], dense: bool) -> dict[str, str]:
    """The settings that all ranks must share."""
    is_wrapped = any(hasattr(module, "no_sync") for module in model.modules())
    if dense and (is_wrapped or any(map(is_dtensor, model.parameters()))):
        raise RuntimeError(
            "the model, or a part of it, is already sharded or wrapped in DDP or FSDP2; "
            "to spread its tables alone, pass dense=False"
        )
    described = {}
    for name, table in tables.items():
        if isinstance(table.store, ShardedStore):
            raise RuntimeError(f"{name} is already sharded")
        if table.store.core.columns.keys() != {"weight"}:
            raise RuntimeError(
                f"an optimizer has state in {name}; shard the model first, and then make the "
                "optimizers and call mh.load"
            )
        settings = {setting: getattr(table, setting) for setting in _SHARED_SETTINGS}
        settings["device"] = table.device.type
        described[name] = ", ".join(f"{key}={value}" for key, value in settings.items())
    return described
