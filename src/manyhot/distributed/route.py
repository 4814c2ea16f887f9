"""The way of one lookup's IDs to their owners, which rows and gradients then follow."""

from typing import TypeVar

from torch import Tensor

from manyhot.arrays import Array
from manyhot.distributed.ranks import GlooRanks
from manyhot.kernels.cpu.index import COUNT, READ, REFRESH

LOOKUPS = {READ: "an evaluating lookup", REFRESH: "an uncounted lookup", COUNT: "a lookup"}
Rows = TypeVar("Rows", Array, Tensor)


class Route:
    """How many IDs go from this rank to each, and how many come."""

    def __init__(self, ranks: GlooRanks, occasion: str, sent: Array) -> None:
        self._ranks, self.sent = ranks, sent
        self.received = ranks.announce(occasion, sent)

    def confirm(self, occasion: str) -> None:
        """Raise unless all ranks are about to take this route again."""
        self._ranks.announce(occasion, self.sent)

    def there(self, values: Rows) -> Rows:
        return self._send(values, self.sent, self.received)

    def back(self, values: Rows) -> Rows:
        return self._send(values, self.received, self.sent)

    def _send(self, values: Rows, sent: Array, received: Array) -> Rows:
        if isinstance(values, Tensor):
            return self._ranks.all_to_all_tensors(values, sent, received)
        return self._ranks.all_to_all(values, sent, received)
