"""Join the other ranks that torchrun has started."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

from manyhot.ranks import SINGLE_PROCESS, Ranks

# One rank may read for hours longer than another. One that dies is noticed at once.
_PATIENCE = timedelta(days=1)


@contextlib.contextmanager
def launched_ranks() -> Iterator[Ranks]:
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield SINGLE_PROCESS
        return
    import torch.distributed as dist  # One process does without torch where it can.

    from manyhot.distributed import init_process_group
    from manyhot.distributed.ranks import all_ranks

    init_process_group("gloo", _PATIENCE)
    yield all_ranks()
    dist.destroy_process_group()
