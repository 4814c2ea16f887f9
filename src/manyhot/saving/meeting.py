"""Say whom a rank waits for, if not all ranks come to a save or a load."""

import threading
import warnings

import numpy as np
import torch.distributed as dist

from manyhot.ranks import Ranks

_SECONDS_OF_PATIENCE = 10.0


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
