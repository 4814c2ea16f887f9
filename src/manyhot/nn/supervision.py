"""Notice at an optimizer's step that a table goes untrained, or that ranks train it apart."""

import functools
import gc
import threading
import warnings
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from manyhot.nn.store import TableStore
from manyhot.ranks import SINGLE_PROCESS
from manyhot.torch_internals import next_node_number


class Moment(NamedTuple):
    """A time within one thread, told by how many autograd nodes it has made."""

    thread: int
    node_number: int


_unheld: dict[int, tuple[weakref.ref[Any], Moment]] = {}
_last_steps: weakref.WeakKeyDictionary[Optimizer, Moment] = weakref.WeakKeyDictionary()
_is_apart: weakref.WeakKeyDictionary[TableStore, bool] = weakref.WeakKeyDictionary()

_HOW_TO_TRAIN = (
    "Give it to an optimizer of mh.optim, which can train the whole model; "
    "mh.split_parameters(model) separates the tables from the rest. "
    "Or freeze it with requires_grad_(False)."
)
_HOW_TO_SHARD = (
    "so the ranks' rows drift apart. Call mh.distributed.shard(model) in place of "
    "DistributedDataParallel, or shard(model, dense=False) beside it or FSDP2"
)


@functools.cache
def supervise_steps(table_type: type[Any]) -> None:
    """From the first table on, check around every step of any optimizer."""

    def check(optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for group in optimizer.param_groups:
            for held in group["params"]:
                if type(held) is table_type:
                    _check_holder(optimizer, held)
        if _unheld and _missed(optimizer):
            # A model that the program has dropped may linger in a cycle.
            gc.collect()
            if missed := _missed(optimizer):
                raise RuntimeError(
                    f"{missed} has a gradient, but no optimizer holds it. {_HOW_TO_TRAIN}"
                )
        note_step(optimizer)

    register_optimizer_step_pre_hook(check)
    # With a closure, backward runs inside the step.
    register_optimizer_step_post_hook(check)


def note_unheld(parameter: Any) -> None:
    """Record that a table which no optimizer holds has just received a gradient."""
    key = id(parameter)
    _unheld[key] = weakref.ref(parameter, lambda _: _unheld.pop(key, None)), _now()


def note_step(optimizer: Optimizer) -> None:
    """Record this moment. Gradients from before it are none of the optimizer's concern."""
    _last_steps[optimizer] = _now()


def note_training(store: TableStore) -> None:
    """Warn at the first step of an unsharded table in a data-parallel job."""
    if not dist.is_initialized() or store.ranks is not SINGLE_PROCESS or store in _is_apart:
        return
    _is_apart[store] = dist.get_world_size() > 1 and _job_is_data_parallel()
    if _is_apart[store]:
        warnings.warn(f"each rank trains a table of its own, {_HOW_TO_SHARD}", stacklevel=1)


def check_not_apart(name: str, store: TableStore) -> None:
    if _is_apart.get(store):
        raise RuntimeError(f"cannot save {name}: each rank has trained its own, {_HOW_TO_SHARD}")


def _check_holder(optimizer: Optimizer, parameter: Any) -> None:
    if optimizer not in parameter.optimizers and parameter.requires_grad:
        kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise RuntimeError(f"{kind} cannot train a growing table. {_HOW_TO_TRAIN}")


def _missed(optimizer: Optimizer) -> str | None:
    """An unheld table that shares this optimizer's loop, as opposed to one left from earlier.

    Its gradient came after the optimizer's last step, or with no forward pass since.
    """
    now = _now()
    last_step = _last_steps.get(optimizer, now)
    for reference, moment in list(_unheld.values()):
        parameter = reference()
        if parameter is None or parameter.optimizers or not parameter.requires_grad:
            continue
        in_this_thread = moment.thread == now.thread == last_step.thread
        recent = moment == now or (in_this_thread and moment > last_step)
        if recent and parameter.grad is not None:
            return repr(parameter.table)
    return None


def _now() -> Moment:
    return Moment(threading.get_ident(), next_node_number())


def _job_is_data_parallel() -> bool:
    """Whether any DDP or FSDP exists. A wrapper leaves no mark on the model that it wraps."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    wrappers = DistributedDataParallel, FSDPModule, FullyShardedDataParallel
    gc.collect()
    return any(issubclass(kind, wrappers) for kind in set(map(type, gc.get_objects())))
