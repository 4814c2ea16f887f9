"""The processes that hold one table between them, and which IDs each of them owns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu import routing


class Ranks:
    """The processes of a job: here just one. `manyhot.distributed` subclasses this for several.

    Every rank must make the same calls in the same order. `occasion` names the call, so that
    ranks that have fallen out of step can say so.
    """

    rank = 0
    size = 1

    def channel(self) -> "Ranks":
        """The same ranks, for calls from another thread. All ranks ask for it together."""
        return self

    def gather(self, occasion: str, value: Any) -> list[Any]:
        """Each rank's value, which is plain JSON, in order."""
        return [value]

    def announce(self, occasion: str, counts: Array) -> Array:
        """Tell rank r `counts[r]`, and hear from each. Raises unless all name the same occasion."""
        return counts

    def all_to_all(self, values: Array, sent: Array, received: Array) -> Array:
        """Send the next `sent[r]` rows to each rank r in turn, and join the rows that come."""
        return values

    def all_reduce(self, values: Array) -> Array:
        """The sum of all ranks' contiguous arrays of one shape. It may overwrite `values`."""
        return values

    def all_gather(self, occasion: str, values: Array) -> Array:
        """The rows of all ranks, in order."""
        sent = np.full(self.size, len(values))
        copies = np.concatenate([values] * self.size)
        return self.all_to_all(copies, sent, self.announce(occasion, sent))

    def fill_in(self, own: Array, places: Array, count: int) -> Array:
        """An array of `count` rows, in which each rank's `own` stand at its `places`."""
        rows = np.zeros((count, *own.shape[1:]), own.dtype)
        rows[places] = own
        return self.all_reduce(rows)

    def total(self, count: int) -> int:
        return int(self.announce("a count", np.full(self.size, count)).sum())

    def nth_least(self, values: Array, n: int) -> int:
        """Of all ranks' integers, counting from 1. It may reorder `values`."""
        values.partition(n - 1)
        return int(values[n - 1])

    def run_on_all(
        self, occasion: str, work: Callable[[], Any], failure: Callable[[str], Exception]
    ) -> list[Any]:
        """Gather what `work` returns. If it raises for one rank, the others raise `failure`."""
        try:
            result = work()
        except Exception as error:
            self.gather(occasion, {"error": str(error) or type(error).__name__})
            raise
        outcomes = self.gather(occasion, {"result": result})
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise failure(f"{outcome['error']} (on rank {rank})")
        return [outcome["result"] for outcome in outcomes]

    def owners(self, fields: Array, ids: Array) -> Array:
        """The rank that each ID belongs to."""
        owners = np.empty(len(ids), np.int32)
        routing.find_owners(fields, ids, self.size, owners)
        return owners

    def share_of(self, shard: int, shards: int) -> float:
        """How much of a shard belongs to this rank, if `shards` ranks wrote one each."""
        start = max(shard * self.size, self.rank * shards)
        stop = min((shard + 1) * self.size, (self.rank + 1) * shards)
        return max(stop - start, 0) / self.size


SINGLE_PROCESS = Ranks()
