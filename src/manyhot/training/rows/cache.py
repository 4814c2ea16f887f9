"""Parsed rows, kept for later passes, and fully shuffled or sorted by time in bounded memory.

Buffers and block shuffles do not mend a sorted file. So rows that outgrow memory are dealt at
random, or by their times, into piles on disk, each small enough to put in order whole.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.spool import Spool, Ticket
from manyhot.data.batch import Batch
from manyhot.training.rows.sample import Sample, known_times

MEMORY_BYTES = 96 << 20
# The allocator reuses blocks of this size, while larger ones come as fresh pages each time.
_LATER_LOADS_IN_MEMORY = 4
_FIRST_PILES = 64
_BATCH_FEATURES = 1 << 18

# Rows, and a number for each by which a reader can choose among them.
Piece = tuple[Batch, Array]


@dataclass
class _Pile:
    spool: Spool
    tickets: list[Ticket] = field(default_factory=list)
    size: int = 0

    def add(self, batch: Batch, priorities: Array) -> None:
        self.size += _size(batch)
        fields = batch.fields.astype(np.min_scalar_type(batch.fields.max(initial=0)))
        values = batch.values[:1] if (batch.values == batch.values[:1]).all() else batch.values
        self.tickets.append(
            self.spool.put((replace(batch, fields=fields, values=values), priorities))
        )

    def pieces(self) -> Iterator[Piece]:
        for batch, priorities in map(self.spool.get, self.tickets):
            values = np.broadcast_to(batch.values, batch.ids.shape)
            yield replace(batch, fields=batch.fields.astype(np.int32), values=values), priorities


class RowCache:
    """Rows for several passes.

    The order of a pass depends on the rows and the seed, never on how they came in batches.
    With no seed, rows keep their order.
    """

    def __init__(self, seed: int | None) -> None:
        self.rows = 0
        self._seed = None if seed is None else seed % 2**64
        self._whole: Piece | None = None
        self._piles: list[_Pile] = []
        self._is_by_time = False

    def fill(self, rows: Iterable[Piece]) -> None:
        """Take in all the rows. It is called once."""
        loads = _in_loads(self._counted(rows))
        if (first := next(loads, None)) is None:
            return
        if _size(first[0]) <= MEMORY_BYTES:
            self._whole = first
            return
        loads, first = _preceded([first], loads), None
        if self._seed is None:
            spool = Spool()
            for load in loads:
                self._piles.append(_Pile(spool))
                self._piles[-1].add(*load)
            return
        random = np.random.default_rng([self._seed, 0])

        def at_random(batch: Batch) -> Array:
            return random.random(len(batch))

        piles = _deal(loads, [_Pile(Spool()) for _ in range(_FIRST_PILES)], at_random)
        while piles:
            if (pile := piles.pop()).size > MEMORY_BYTES:
                spool = Spool()
                smaller = [_Pile(spool) for _ in range(2 * pile.size // MEMORY_BYTES)]
                self._piles += _deal(_in_loads(pile.pieces()), smaller, at_random)
            else:
                self._piles.append(pile)

    def sort_by_time(self, seed: int, sample: Sample) -> None:
        """From now on its passes go by time, and only rows that tie are shuffled."""
        self._seed = seed % 2**64
        self._is_by_time = True
        if self._piles:
            random = np.random.default_rng([self._seed, 0])
            spool = Spool()
            count = 2 * sum(pile.size for pile in self._piles) // MEMORY_BYTES
            piles = [_Pile(spool) for _ in range(count)]
            loads = _in_loads(self.pieces())
            self._piles = _deal(
                loads, piles, lambda x: sample.shares_before(known_times(x), random)
            )

    def read(
        self, number: int = 0, wanted: Callable[[Array], Array] | None = None
    ) -> Iterator[Batch]:
        """The pass of this `number`, over the rows whose priorities are `wanted`."""
        random = None if self._seed is None else np.random.default_rng([self._seed, 1, number])
        order = np.arange(len(self._piles))
        if random is not None and not self._is_by_time:
            order = random.permutation(len(self._piles))
        loads = (_joined(list(self._piles[place].pieces())) for place in order)
        for batch, priorities in [self._whole] if self._whole else loads:
            chosen = np.arange(len(batch)) if wanted is None else np.flatnonzero(wanted(priorities))
            if random is not None:
                random.shuffle(chosen)
            if self._is_by_time:
                chosen = chosen[known_times(batch)[chosen].argsort(kind="stable")]
            step = max(len(batch) * _BATCH_FEATURES // max(len(batch.ids), _BATCH_FEATURES), 1)
            for start in range(0, len(chosen), step):
                yield batch.take(chosen[start : start + step])

    def pieces(self) -> Iterator[Piece]:
        """All that it was filled with. They are in order if it has no seed."""
        if self._whole:
            return iter([self._whole])
        return (piece for pile in self._piles for piece in pile.pieces())

    def _counted(self, rows: Iterable[Piece]) -> Iterator[Piece]:
        for batch, priorities in rows:
            self.rows += len(batch)
            # The copy lets go of the reader's far larger buffers.
            yield Batch.join([batch]), priorities


def _deal(
    loads: Iterable[Piece], piles: list[_Pile], places: Callable[[Batch], Array]
) -> list[_Pile]:
    """`places` tells how far along the piles each row belongs, from 0 to 1."""
    for batch, priorities in loads:
        numbers = np.minimum(places(batch) * len(piles), len(piles) - 1).astype(np.int32)
        ends = np.bincount(numbers, minlength=len(piles)).cumsum()
        shares = np.split(np.argsort(numbers, kind="stable"), ends[:-1])
        for pile, chosen in zip(piles, shares, strict=True):
            if len(chosen):
                pile.add(batch.take(chosen), priorities[chosen])
    return [pile for pile in piles if pile.tickets]


def _in_loads(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Join pieces until they pass the memory limit, and from then on a share of it."""
    held: list[Piece] = []
    size = 0
    limit = MEMORY_BYTES
    for piece in pieces:
        held.append(piece)
        if (size := size + _size(piece[0])) > limit:
            yield _joined(held)
            size = 0
            limit = MEMORY_BYTES // _LATER_LOADS_IN_MEMORY
    if size:
        yield _joined(held)


def _joined(pieces: list[Piece]) -> Piece:
    """Empties the list, so that the rows are not held twice."""
    batches: Sequence[Batch] = [batch for batch, _ in pieces]
    priorities = np.concatenate([priorities for _, priorities in pieces])
    pieces.clear()
    return Batch.join(batches), priorities


def _preceded(first: list[Piece], rest: Iterator[Piece]) -> Iterator[Piece]:
    yield first.pop()
    yield from rest


def _size(batch: Batch) -> int:
    return 16 * len(batch.ids) + 32 * len(batch)
