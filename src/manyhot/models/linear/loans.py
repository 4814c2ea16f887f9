"""Borrow the beliefs of some IDs from the shards or the ranks that hold them."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.kernels.cpu.index import padding_array
from manyhot.kernels.cpu.routing import KEY, sort_by_owner
from manyhot.models.linear import lending
from manyhot.models.linear.beliefs import BeliefTable
from manyhot.models.linear.keys import FoundIds
from manyhot.ranks import Ranks


class Request:
    """Keys, in the order of the shards or ranks that hold them. All ranks `send` together.

    Attributes:
        places: where each key stands in that order.
        spans: the keys of each of this rank's shards, among those that `send` gives.
    """

    def __init__(self, keys: FoundIds, table: BeliefTable, ranks: Ranks) -> None:
        self._ranks = ranks
        self._keys = recycled((len(keys.ids),), KEY)
        self.places = recycled((len(keys.ids),), np.int32)
        ends = np.zeros(ranks.size * len(table.shards), np.int64)
        given = keys.fields, keys.ids, keys.repeats
        sort_by_owner(*given, padding_array(None), ends, self.places, self._keys)
        edges = [0, *ends.tolist()]
        self.spans = [slice(*span) for span in itertools.pairwise(edges)]
        self._sent = self._received = np.diff(edges)

    def send(self) -> Array:
        """The keys that this rank is asked for."""
        keys = self._keys
        del self._keys
        if self._ranks.size > 1:
            self._received = self._ranks.announce("a piece of the linear model", self._sent)
            self.spans = [slice(None)]
        return self.to_holders(keys)

    def to_holders(self, values: Array) -> Array:
        return self._ranks.all_to_all(values, self._sent, self._received)

    def from_holders(self, values: Array) -> Array:
        return self._ranks.all_to_all(values, self._received, self._sent)

    def in_order_of_keys(self, answers: Array) -> Array:
        beliefs = recycled(answers.shape, np.float32)
        lending.arrange(answers, self.places, beliefs)
        return beliefs


class Loan:
    """The beliefs of a piece's IDs, on their way from the table and back."""

    def __init__(self, keys: FoundIds, table: BeliefTable, ranks: Ranks) -> None:
        self._table = table
        self._request = Request(keys, table, ranks)
        self._rows = np.empty(0, np.int32)
        self._lent = np.empty(0, np.float32)
        self._is_whole = False

    def borrow(self, step: int, reach: Callable[[int], None], *, admit: bool) -> None:
        """Copy the beliefs out. It calls `reach` with each shard's number before it uses it."""
        table, asked = self._table, self._request.send()
        self._rows = recycled((len(asked),), np.int32)
        lent = recycled((len(asked), table.width), np.float32)
        for number, span in enumerate(self._request.spans):
            reach(number)
            shard = table.shards[number]
            shard.step = step
            shard.lend(asked[span], table.absent, self._rows[span], lent[span], admit=admit)
        self._lent = self._request.from_holders(lent)

    def copy(self) -> Array:
        """The beliefs, in the order of the keys."""
        return self._request.in_order_of_keys(self._lent)

    def settle(self, beliefs: Array, *, is_whole: bool) -> None:
        """Take the copy back. It `is_whole` if nothing else can have changed the table."""
        self._is_whole = is_whole
        lending.prepare_return(beliefs, self._request.places, self._lent, is_whole)

    def send_back(self) -> None:
        self._lent = self._request.to_holders(self._lent)

    def return_to(self, number: int) -> None:
        span = self._request.spans[number]
        matrix = self._table.shards[number].rows
        lending.take_back(matrix, self._rows[span], self._lent[span], self._is_whole)


def read_from_holders(keys: FoundIds, table: BeliefTable, ranks: Ranks) -> Array:
    """A copy of the beliefs, which changes nothing. All ranks call it together."""
    if ranks.size == 1:
        return table.read(keys.fields, keys.ids)
    request = Request(keys, table, ranks)
    found = table.read(*_fields_and_ids(request.send()))
    return request.in_order_of_keys(request.from_holders(found))


def admit_each(
    fields: Sequence[Array], ids: Sequence[Array], table: BeliefTable, ranks: Ranks
) -> Array:
    """Whether each feature's ID has a row by then, under the entry rule. All ranks call it.

    One occurrence at a time, so that the result does not depend on where pieces end.
    """
    (shard,) = table.shards
    every = np.concatenate(fields), np.concatenate(ids)
    if ranks.size == 1:
        return shard.admit(*every) >= 0
    request = Request(FoundIds(*every, np.ones(len(every[1]), np.int32), np.empty(0)), table, ranks)
    is_admitted = shard.admit(*_fields_and_ids(request.send())) >= 0
    answers: Array = request.from_holders(is_admitted)[request.places]
    return answers


def _fields_and_ids(keys: Array) -> tuple[Array, Array]:
    return np.ascontiguousarray(keys["field"]), np.ascontiguousarray(keys["id"])
