"""The processes that hold one table between them, and which IDs each of them owns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu import routing


class Team:
    """A process on its own. `manyhot.distributed` subclasses this for several.

    Every member must make the same calls in the same order. `occasion` names the call, so that
    members that have fallen out of step can say so.
    """

    rank = 0
    size = 1

    def gather(self, occasion: str, value: Any) -> list[Any]:
        """Each member's value, which is plain JSON, in the order of their ranks."""
        return [value]

    def announce(self, occasion: str, counts: Array) -> Array:
        """Tell rank r `counts[r]`, and hear from each. Raises unless all name the same occasion."""
        return counts

    def exchange(self, values: Array, sent: Array, received: Array) -> Array:
        """Send the next `sent[r]` rows to each rank r in turn, and join the rows that come."""
        return values

    def add_up(self, values: Array) -> Array:
        """The sum of all members' contiguous arrays of one shape. It may overwrite `values`."""
        return values

    def join(self, occasion: str, values: Array) -> Array:
        """All members' rows, in the order of their ranks."""
        sent = np.full(self.size, len(values))
        copies = np.concatenate([values] * self.size)
        return self.exchange(copies, sent, self.announce(occasion, sent))

    def total(self, count: int) -> int:
        return int(self.announce("a count", np.full(self.size, count)).sum())

    def nth_least(self, values: Array, n: int) -> int:
        """Of all members' integers, counting from 1. It may reorder `values`."""
        values.partition(n - 1)
        return int(values[n - 1])

    def together(
        self, occasion: str, work: Callable[[], Any], failure: Callable[[str], Exception]
    ) -> list[Any]:
        """Gather what `work` returns. If it raises for one member, the others raise `failure`."""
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
        """How much of a shard belongs to this member, if a team of `shards` wrote it."""
        start = max(shard * self.size, self.rank * shards)
        stop = min((shard + 1) * self.size, (self.rank + 1) * shards)
        return max(stop - start, 0) / self.size


ALONE = Team()
