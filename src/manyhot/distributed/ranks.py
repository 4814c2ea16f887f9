"""The default process group: its start, and the exchanges of arrays between its ranks."""

import json
import math
import secrets
import time
import weakref
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from manyhot.arrays import Array
from manyhot.ranks import Ranks
from manyhot.table.cpu.storage import aligned
from manyhot.threads import starting_patient_threads
from manyhot.torch_internals import timeout_of

_GREETING = np.dtype([("count", "i8"), ("occasion", "S120")])
# With this many guesses in an exchange, eight exchanges find any 64-bit number.
_GUESSES = 256
# Short beside the start of a process, and long enough to leave the store to the other ranks.
_SECONDS_BETWEEN_ANSWERS = 0.02

_known: "weakref.WeakKeyDictionary[dist.ProcessGroup, GlooRanks]" = weakref.WeakKeyDictionary()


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
        time.sleep(_SECONDS_BETWEEN_ANSWERS)
    return token


def all_ranks() -> "GlooRanks":
    """The ranks of the running group. Every rank must make the first call."""
    world = dist.group.WORLD
    if world is None:
        raise RuntimeError(
            "no process group is running; start the program with torchrun, and first call "
            "torch.distributed.init_process_group()"
        )
    if world not in _known:
        _known[world] = GlooRanks(world)
    return _known[world]


class GlooRanks(Ranks):
    """Ranks whose exchanges on the CPU have a gloo group of their own, whatever the default is.

    `bytes_sent` counts what has left for other ranks.
    """

    def __init__(self, world: dist.ProcessGroup) -> None:
        self.rank = world.rank()
        self.size = world.size()
        self.bytes_sent = 0
        timeout = timeout_of(world)
        # Gloo's polling thread would else interrupt one that holds its lock, and spin on that.
        with starting_patient_threads():
            group = dist.new_group(backend="gloo", timeout=timeout)
        # Held weakly, so that `destroy_process_group` closes it.
        self._held = weakref.ref(group)
        self._channel: GlooRanks | None = None

    def channel(self) -> Ranks:
        if self._channel is None and (world := dist.group.WORLD) is not None:
            self._channel = GlooRanks(world)
        return self._channel or self

    @property
    def _group(self) -> Any:
        if (group := self._held()) is None:
            raise RuntimeError("the process group that this model was sharded over has ended")
        return group

    def announce(self, occasion: str, counts: Array) -> Array:
        sent = np.empty(self.size, _GREETING)
        sent["count"] = counts
        sent["occasion"] = occasion.encode()
        each = np.ones(self.size, np.int64)
        heard = self.all_to_all(sent, each, each)
        if (astray := heard["occasion"] != sent["occasion"]).any():
            other = int(astray.argmax())
            raise RuntimeError(
                f"the ranks are out of step: rank {self.rank} is at {occasion}, but rank {other} "
                f"at {heard['occasion'][other].decode(errors='replace')}. All must make the same "
                "calls on a sharded model, in the same order; where their numbers of batches may "
                "differ, loop over mh.distributed.in_lockstep(batches)"
            )
        return heard["count"].copy()

    def all_to_all(self, values: Array, sent: Array, received: Array) -> Array:
        length = int(received.sum())
        width = math.prod(values.shape[1:])
        out = aligned(length, width, values.dtype).reshape(length, *values.shape[1:])
        size = width * values.itemsize
        dist.all_to_all_single(
            _bytes(out),
            _bytes(values),
            (received * size).tolist(),
            (sent * size).tolist(),
            group=self._group,
        )
        self.bytes_sent += int(sent.sum() - sent[self.rank]) * size
        return out

    def all_to_all_tensors(
        self, values: torch.Tensor, sent: Array, received: Array
    ) -> torch.Tensor:
        """As `all_to_all`. Tensors on a GPU go by the default group, which there is NCCL's."""
        if values.is_cpu:
            # NumPy lacks bfloat16.
            bits = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
            return torch.from_numpy(self.all_to_all(bits.numpy(), sent, received)).view(
                values.dtype
            )
        out = values.new_empty(int(received.sum()), *values.shape[1:])
        dist.all_to_all_single(out, values.contiguous(), received.tolist(), sent.tolist())
        self.bytes_sent += int(sent.sum() - sent[self.rank]) * values.nbytes // max(len(values), 1)
        return out

    def gather(self, occasion: str, value: Any) -> list[Any]:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        sent = np.full(self.size, len(text))
        received = self.announce(occasion, sent)
        texts = self.all_to_all(np.tile(text, self.size), sent, received)
        return [json.loads(x.tobytes()) for x in np.split(texts, received.cumsum()[:-1])]

    def all_reduce(self, values: Array) -> Array:
        dist.all_reduce(torch.from_numpy(values), group=self._group)
        return values

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Give every rank's tensor the values of rank 0's. NCCL takes no tensor on the CPU."""
        dist.broadcast(tensor, 0, self._group if tensor.is_cpu else None)

    def broadcast_object(self, value: Any, source: int) -> Any:
        """The value of the rank `source`, which is pickled."""
        held = [value]
        dist.broadcast_object_list(held, source, self._group)
        return held[0]

    def nth_least(self, values: Array, n: int) -> int:
        """Narrow the range that holds it, by asking how many values lie below some guesses."""
        values.sort()
        extremes = values[[0, -1]].tolist() if len(values) else []
        bounds = [x for pair in self.gather("eviction", extremes) for x in pair]
        low, high = min(bounds), max(bounds)
        while low < high:
            guesses = [low + (high - low) * i // (_GUESSES - 1) for i in range(_GUESSES)]
            counts = values.searchsorted(np.array(guesses, values.dtype), side="right")
            enough = int(self.all_reduce(counts).searchsorted(n))
            high = guesses[enough]
            if enough:
                low = guesses[enough - 1] + 1
        return int(low)


def _bytes(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
