"""Notice a table that each rank trains for itself while the rest of the model is kept alike."""

import gc
import warnings
import weakref

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from manyhot.nn.store import TableStore
from manyhot.ranks import SINGLE_PROCESS

_REMEDY = (
    "so the ranks' rows drift apart. Call mh.distributed.shard(model) in place of "
    "DistributedDataParallel, or shard(model, dense=False) beside it or FSDP2"
)

_is_apart: weakref.WeakKeyDictionary[TableStore, bool] = weakref.WeakKeyDictionary()


def note_training(store: TableStore) -> None:
    """Warn at the first step of an unsharded table in a data-parallel job."""
    if not dist.is_initialized() or store.ranks is not SINGLE_PROCESS or store in _is_apart:
        return
    _is_apart[store] = dist.get_world_size() > 1 and _job_is_data_parallel()
    if _is_apart[store]:
        warnings.warn(f"each rank trains a table of its own, {_REMEDY}", stacklevel=1)


def check_not_apart(name: str, store: TableStore) -> None:
    if _is_apart.get(store):
        raise RuntimeError(f"cannot save {name}: each rank has trained its own, {_REMEDY}")


def _job_is_data_parallel() -> bool:
    """A wrapper leaves no mark on what it wraps, and need not be a part of the saved model."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    wrappers = DistributedDataParallel, FSDPModule, FullyShardedDataParallel
    gc.collect()
    return any(issubclass(kind, wrappers) for kind in set(map(type, gc.get_objects())))
