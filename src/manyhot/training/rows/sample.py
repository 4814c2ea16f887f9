"""One sample of all of a log's rows, from which its order and its level are judged."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.kernels.cpu.hashing import GOLDEN
from manyhot.ranks import Ranks
from manyhot.training.rows.shares import gathered, no_rows

# For the rows with a label above 0, and again for the others. A feature takes 16 bytes.
_MAX_NUMBERS = 3 << 19
_NUMBERS_BESIDES_FEATURES = 4


@dataclass(frozen=True)
class Sample:
    """The same rows on every rank, in the order of the log.

    Attributes:
        counts: how many of the log's rows each stands for.
        places: the share of the log that lies before each.
    """

    rows: Batch
    counts: Array
    places: Array

    @cached_property
    def times(self) -> Array:
        """Without a clock these are the places. A row with no time counts as the earliest."""
        return self.places if self.rows.times is None else known_times(self.rows)

    def weighted(self, chosen: Array) -> Batch:
        """The rows under this mask, weighted for those that they stand for."""
        rows = self.rows if chosen.all() else self.rows.take(np.flatnonzero(chosen))
        return replace(rows, weights=rows.weights * self.counts[chosen])

    def time_at(self, share: float) -> float:
        """The time before which this share of the log lies."""
        times, shares = self._course
        return float(times[min(int(shares[1:].searchsorted(share)), len(times) - 1)])

    def shares_before(self, times: Array, random: np.random.Generator) -> Array:
        """The share of the log that lies before each time. Ties fall at random."""
        known, shares = self._course
        least, most = (shares[known.searchsorted(times, side)] for side in ("left", "right"))
        return random.uniform(least, most)

    @cached_property
    def _course(self) -> tuple[Array, Array]:
        order = self.times.argsort()
        return self.times[order], np.append(0, self.counts[order].cumsum()) / self.counts.sum()


class Sampling:
    """It is shown every row, and keeps an even share that does not depend on the batches.

    Rows with a label above 0 are sampled apart from the others, since either may be rare.
    """

    def __init__(self, schema: Schema, ranks: Ranks) -> None:
        self._schema = schema
        self._ranks = ranks
        self._rows = 0
        outputs = len(schema.classes or schema.labels)
        self._sides = [_Side(_MAX_NUMBERS // ranks.size, outputs) for _ in range(2)]

    def add(self, batch: Batch) -> None:
        is_above = is_above_zero(batch)
        for side, mask in zip(self._sides, (~is_above, is_above), strict=True):
            side.add(batch, np.flatnonzero(mask), self._rows)
        self._rows += len(batch)

    def finish(self) -> Sample:
        """All ranks call it together."""
        pieces = [piece for side in self._sides for piece in side.pieces]
        counts = np.concatenate([side.counts() for side in self._sides])
        numbers = np.concatenate([np.empty(0), *(piece.numbers for piece in pieces)])
        rows = Batch.join([piece.rows for piece in pieces]) if pieces else no_rows(self._schema)
        # So that the rows are not held three times.
        for held in (pieces, *(side.pieces for side in self._sides)):
            held.clear()
        places = self._ranks.all_gather("a sample", (numbers + 0.5) / max(self._rows, 1))
        counts = self._ranks.all_gather("a sample", counts)
        order = places.argsort(kind="stable")
        return Sample(gathered(rows, self._ranks).take(order), counts[order], places[order])


@dataclass(frozen=True)
class _Piece:
    """Some rows, their numbers in the log, and the draws that decide how long they are kept."""

    rows: Batch
    numbers: Array
    draws: Array

    def within(self, most_draw: np.uint64) -> "_Piece":
        kept = np.flatnonzero(self.draws <= most_draw)
        return _Piece(self.rows.take(kept), self.numbers[kept], self.draws[kept])


class _Side:
    """Its share of the rows halves whenever they outgrow their room."""

    def __init__(self, room: int, outputs: int) -> None:
        self.pieces: list[_Piece] = []
        self._room = room
        self._row_size = outputs + _NUMBERS_BESIDES_FEATURES
        self._most_draw = np.uint64(2**64 - 1)
        self._seen = 0
        self._size = 0

    def add(self, batch: Batch, chosen: Array, rows_before: int) -> None:
        # Multiples of the golden ratio spread evenly over any stretch, and follow no period.
        draws = np.arange(self._seen, self._seen + len(chosen), dtype=np.uint64) * GOLDEN
        self._seen += len(chosen)
        is_kept = draws <= self._most_draw
        if not is_kept.any():
            return
        kept = chosen[is_kept]
        self.pieces.append(_Piece(batch.take(kept), rows_before + kept, draws[is_kept]))
        self._size += self._size_of(self.pieces[-1])
        while self._size > self._room and self._most_draw:
            self._most_draw >>= np.uint64(1)
            for place, piece in enumerate(self.pieces):
                self.pieces[place] = piece.within(self._most_draw)
            self.pieces = [piece for piece in self.pieces if len(piece.rows)]
            self._size = sum(map(self._size_of, self.pieces))

    def counts(self) -> Array:
        kept = sum(len(piece.rows) for piece in self.pieces)
        return np.full(kept, self._seen / max(kept, 1))

    def _size_of(self, piece: _Piece) -> int:
        return len(piece.rows.ids) + self._row_size * len(piece.rows)


def is_above_zero(batch: Batch) -> Array:
    """Whether each row has a label above 0."""
    is_above: Array = batch.labels > 0
    return is_above if is_above.ndim == 1 else np.asarray(is_above.any(1))


def known_times(batch: Batch) -> Array:
    """A row with no time counts as the earliest."""
    assert batch.times is not None
    return np.where(np.isnan(batch.times), -np.inf, batch.times)
