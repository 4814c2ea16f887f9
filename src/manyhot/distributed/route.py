"""The way of one lookup's IDs to their owners, which rows and gradients then follow."""

import numpy as np
from torch import Tensor

from manyhot.arrays import Array
from manyhot.distributed.ranks import GlooRanks


class Route:
    """How many IDs are `sent` from this rank to each, and how many are `received` from each."""

    def __init__(self, ranks: GlooRanks, occasion: str, sent: Array) -> None:
        self._ranks = ranks
        self.sent = sent
        self.received = ranks.announce(occasion, sent)

    @staticmethod
    def to_owners(ranks: GlooRanks, occasion: str, owners: Array) -> tuple["Route", Array]:
        """The route of IDs with these owners, and the order in which they must take it."""
        route = Route(ranks, occasion, np.bincount(owners, minlength=ranks.size))
        return route, owners.argsort(kind="stable")

    def confirm(self, occasion: str) -> None:
        """Raise unless all ranks are about to take this route again."""
        self._ranks.announce(occasion, self.sent)

    def there(self, values: Tensor) -> Tensor:
        return self._ranks.all_to_all_tensors(values, self.sent, self.received)

    def back(self, values: Tensor) -> Tensor:
        return self._ranks.all_to_all_tensors(values, self.received, self.sent)
