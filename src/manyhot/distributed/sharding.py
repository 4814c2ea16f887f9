"""`shard`: turn a model written for one process into one that all ranks hold together."""

from typing import Any, TypeVar

from torch import nn

from manyhot.distributed.ranks import all_ranks
from manyhot.distributed.replicas import Replicas
from manyhot.distributed.store import ShardedStore
from manyhot.nn.parameter import named_tables
from manyhot.nn.table import EmbeddingTable

_SHARED_SETTINGS = ("dim", "fields", "dtype", "entry", "max_rows", "padding_id", "init_std")

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, **ddp_options: Any) -> Model:
    """Spread the model's tables over all ranks, and average its gradients over them.

    Every rank calls this, after `torch.distributed.init_process_group` and before it makes its
    optimizers. The model is changed in place and returned. As with `DistributedDataParallel`,
    which gets the dense parameters and `ddp_options`, all ranks start from rank 0's weights, and
    `model.no_sync()` puts off the averaging of dense gradients.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    ranks = all_ranks()
    tables = named_tables(model)
    described = ranks.run_on_all("shard", lambda: _describe(model, tables), RuntimeError)
    for rank, theirs in enumerate(described):
        if theirs != described[0]:
            raise ValueError(f"rank 0 has the tables {described[0]}, but rank {rank} has {theirs}")

    replicas = Replicas(model, ddp_options)
    model.no_sync = replicas.no_sync  # type: ignore[assignment]
    for name, table in tables.items():
        with table.store.lock:
            table.store = ShardedStore(table.store, ranks, name, replicas)
    return model


def _describe(model: nn.Module, tables: dict[str, EmbeddingTable]) -> dict[str, str]:
    """The settings that all ranks must share."""
    if any(hasattr(module, "no_sync") for module in model.modules()):
        raise RuntimeError("the model, or a part of it, is already sharded or wrapped in DDP")
    described = {}
    for name, table in tables.items():
        if isinstance(table.store, ShardedStore):
            raise RuntimeError(f"{name} is already sharded")
        if table.store.has_any_state():
            raise RuntimeError(
                f"an optimizer has state in {name}; shard the model first, and then make the "
                "optimizers and call mh.load"
            )
        settings = {setting: getattr(table, setting) for setting in _SHARED_SETTINGS}
        settings["device"] = table.device.type
        described[name] = ", ".join(f"{key}={value}" for key, value in settings.items())
    return described
