"""A full shuffle in bounded memory. Buffers and block shuffles do not mend a sorted file."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch

MEMORY_BYTES = 96 << 20
_PILE_BITS = 6
_BATCH_FEATURES = 1 << 18

_Keyed = tuple[Array, Batch]


def shuffled(batches: Iterable[Batch], seed: int) -> Iterator[Batch]:
    """Sort by random keys, so that the order depends only on the seed and the number of rows."""
    random = np.random.PCG64(seed % 2**64)
    yield from _sorted(((random.random_raw(len(batch)), batch) for batch in batches), 64)


def _sorted(pieces: Iterator[_Keyed], unused_bits: int) -> Iterator[Batch]:
    """Sort in memory if all fits. If not, deal into piles on disk by the next bits of the key."""
    held, size = [], 0
    for keys, batch in pieces:
        # The copy lets go of the reader's far larger buffers.
        held.append((keys, Batch.join([batch])))
        size += batch.nbytes
        if size > MEMORY_BYTES and unused_bits >= _PILE_BITS:
            break
    else:
        if held:
            yield from _sorted_in_memory(held)
        return

    unused_bits -= _PILE_BITS
    with contextlib.ExitStack() as stack:
        # These files have no name, so not even a killed run leaves them behind.
        piles = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(1 << _PILE_BITS)]
        for keys, batch in itertools.chain((held.pop() for _ in range(len(held))), pieces):
            numbers = (keys >> np.uint64(unused_bits)) % np.uint64(len(piles))
            for number in np.unique(numbers):
                chosen = np.flatnonzero(numbers == number)
                for array in (keys[chosen], *vars(batch.take(chosen)).values()):
                    np.save(piles[number], array)
        for pile in piles:
            yield from _sorted(_read_pile(pile), unused_bits)


def _sorted_in_memory(held: list[_Keyed]) -> Iterator[Batch]:
    order = np.argsort(np.concatenate([keys for keys, _ in held]))
    whole = Batch.join([batch for _, batch in held])
    held.clear()
    for examples in np.array_split(order, min(len(whole.ids) // _BATCH_FEATURES + 1, len(order))):
        yield whole.take(examples)


def _read_pile(pile: IO[bytes]) -> Iterator[_Keyed]:
    with pile:
        size = pile.tell()
        pile.seek(0)
        while pile.tell() < size:
            yield np.load(pile), Batch(*(np.load(pile) for _ in Batch.__dataclass_fields__))
