"""Give every rank the same number of batches."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from torch import Tensor

from manyhot.distributed.ranks import all_ranks
from manyhot.ragged import Ragged
from manyhot.torch_internals import map_leaves

Item = TypeVar("Item")
_ENDED: Any = object()


def in_lockstep(batches: Iterable[Item], *, empty: Item | None = None) -> Iterator[Item]:
    """This rank's batches, and then empty ones for as long as any rank has more.

    A rank that has run out still has to serve its rows, and to take every step that the others
    take. `empty` defaults to a batch with the first axis of each tensor and Ragged cut to zero.
    Without a process group this is `batches` itself.
    """
    if not dist.is_initialized():
        yield from batches
        return
    ranks = all_ranks()
    remaining = iter(batches)
    is_first = True
    while True:
        batch = next(remaining, _ENDED)
        going_on = ranks.announce("the next batch", np.full(ranks.size, batch is not _ENDED))
        if not going_on.any():
            return
        if is_first and empty is None:
            empty = None if batch is _ENDED else map_leaves(_emptied, batch, Ragged)
            if not going_on.all():
                # A rank with no batch at all cannot know what one looks like.
                theirs = ranks.broadcast_object(empty, int(going_on.argmax()))
                empty = map_leaves(_on_own_device, theirs, Ragged)
        is_first = False
        yield empty if batch is _ENDED else batch  # type: ignore[misc]


def _on_own_device(value: Any) -> Any:
    """What lay on another rank's GPU moves to this rank's."""
    return value.to(value.device.type) if isinstance(value, Tensor | Ragged) else value


def _emptied(value: Any) -> Any:
    # The copies let go of the batch's memory.
    if isinstance(value, Ragged):
        return value[:0].to(copy=True)
    if isinstance(value, np.ndarray) and value.ndim:
        return value[:0].copy()
    return value[:0].clone() if isinstance(value, Tensor) and value.dim() else value
