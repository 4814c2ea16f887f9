"""Start the process group so that it also works after torchrun has restarted the job."""

import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous


def init_process_group(backend: str = "gloo", timeout: timedelta = timedelta(minutes=30)) -> None:
    """`torch.distributed.init_process_group`, for a job under `torchrun --max-restarts`.

    torchrun keeps its store through a restart, so gloo can read the address of a rank that has
    died, and then fails or hangs. Here each attempt has keys of its own.
    """
    store, rank, size = next(rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    fresh = dist.PrefixStore(_name_attempt(store, rank, size, timeout), store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, timeout=timeout, store=fresh, rank=rank, world_size=size)


def _name_attempt(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """Rank 0's token, which each rank gets in answer to its own. Hosts count restarts apart."""
    token = f"manyhot/{secrets.token_hex(8)}"
    if rank:
        store.set(f"manyhot/asks/{rank}", token)
        name: str = store.get(f"{token}/answer").decode()
        store.add(f"{name}/heard", 1)
        return name
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{token}/heard", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {size} ranks have started within {timeout}")
        for other in range(1, size):
            store.set(store.get(f"manyhot/asks/{other}").decode() + "/answer", token)
        time.sleep(0.02)
    return token
