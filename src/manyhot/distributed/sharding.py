"""`shard`: turn a model written for one process into one that all ranks hold together."""

from typing import Any, TypeVar

import numpy as np
from torch import nn

from manyhot.distributed.placement import Sharded
from manyhot.distributed.ranks import GlooRanks, all_ranks
from manyhot.distributed.replicas import Replicas
from manyhot.distributed.route import Route
from manyhot.nn.parameter import named_tables
from manyhot.nn.table import EmbeddingTable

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
    ranks, tables = all_ranks(), named_tables(model)
    described = ranks.run_on_all("shard", lambda: _describe(model, tables), RuntimeError)
    for rank, theirs in enumerate(described):
        if theirs != described[0]:
            raise ValueError(f"rank 0 has the tables {described[0]}, but rank {rank} has {theirs}")

    replicas = Replicas(model, ddp_options)
    model.no_sync = replicas.no_sync  # type: ignore[assignment]
    for name, table in tables.items():
        with table.lock:
            table.placement = Sharded(ranks, name, replicas)
            _deal_out(table, ranks)
    return model


def _describe(model: nn.Module, tables: dict[str, EmbeddingTable]) -> dict[str, str]:
    """The settings that all ranks must share."""
    if any(hasattr(module, "no_sync") for module in model.modules()):
        raise RuntimeError("the model, or a part of it, is already sharded or wrapped in DDP")
    described = {}
    for name, table in tables.items():
        if isinstance(table.placement, Sharded):
            raise RuntimeError(f"{name} is already sharded")
        if len(table.core.columns) > 1:
            raise RuntimeError(
                f"an optimizer has state in {name}; shard the model first, and then make the "
                "optimizers and call mh.load"
            )
        names = "dim", "fields", "dtype", "entry", "max_rows", "padding_id"
        settings = {x: getattr(table, x) for x in names} | {"init_std": table.core.init_std}
        settings["device"] = table.device.type
        described[name] = ", ".join(f"{key}={value}" for key, value in settings.items())
    return described


def _deal_out(table: EmbeddingTable, ranks: GlooRanks) -> None:
    """Replace each rank's table by its share of rank 0's, seed and counters included."""
    held = table.core
    lengths = [len(held), held.waiting]
    clock, (rows, waiting) = ranks.gather("shard", [table.clock(), lengths])[0]
    core = table.blank(clock)
    core.reserve(rows // ranks.size, waiting // ranks.size)
    parts = held.parts() if ranks.rank == 0 else iter(())
    while True:
        part = next(parts, {})
        layout = {name: [array.dtype.str, array.shape[1:]] for name, array in part.items()}
        if not (layout := ranks.gather("shard", layout)[0]):
            break
        part = part or {name: np.empty((0, *rest), kind) for name, (kind, rest) in layout.items()}
        owners = ranks.owners(part["field"], part["id"])
        route = Route(ranks, "shard", np.bincount(owners, minlength=ranks.size))
        order = owners.argsort(kind="stable")
        core.restore({name: route.there(part[name][order]) for name in sorted(part)})
    table.replace_core(core)
