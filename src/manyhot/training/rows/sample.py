"""One sample of all of a log's rows, from which its order and its level are judged."""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.kernels.compiler.jit import kernel_holding_gil
from manyhot.kernels.cpu.hashing import GOLDEN
from manyhot.ranks import Ranks
from manyhot.training.rows.shares import gathered, no_rows

# For the rows with a label above 0, and again for the others. A feature takes 16 bytes.
_MAX_NUMBERS = 3 << 18
# What a row costs besides, mostly in time. It keeps a side of narrow rows under 25,000.
_NUMBERS_BESIDES_FEATURES = 24
# For each side of a balanced sample, which a small training must not wait for.
_BALANCED_ROWS, _BALANCED_FEATURES = 1_000, 1 << 19
# The log ends where all but this share of its times lie, since a few may be years off.
STRAY_SHARE = 0.001
DAY = 86_400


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
        """Each row's time, or its place if there is no clock. A missing time is the earliest."""
        return self.places if self.rows.times is None else known_times(self.rows)

    def weighted(self, chosen: Array) -> Batch:
        """The rows under this mask, weighted for those that they stand for."""
        rows = self.rows if chosen.all() else self.rows.take(np.flatnonzero(chosen))
        return replace(rows, weights=rows.weights * self.counts[chosen])

    def balanced(self) -> Batch:
        """A few rows of each side, however rare it is. They weigh 1, and come in random order."""
        random, rows = np.random.default_rng(0), self.rows
        most = min(_BALANCED_ROWS, _BALANCED_FEATURES * len(rows) // max(len(rows.ids), 1))
        is_above = _is_above_zero(rows)
        sides = [random.permutation(np.flatnonzero(x))[:most] for x in (is_above, ~is_above)]
        chosen = random.permutation(np.concatenate(sides))
        return replace(rows.take(chosen), weights=np.ones(len(chosen)))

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


class _Drawn(NamedTuple):
    """Some rows, their numbers in the log, their sides, and the draws by which they are kept."""

    rows: Batch
    numbers: Array
    sides: Array
    draws: Array


class Sampling:
    """A sample in the making: an even share of the rows, which does not depend on the batches.

    Rows with a label above 0 are a side of their own, since either side may be rare. A side's
    share halves whenever it outgrows its room.
    """

    def __init__(self, schema: Schema, ranks: Ranks) -> None:
        self._ranks = ranks
        self._row_size = len(schema.classes or schema.labels) + _NUMBERS_BESIDES_FEATURES
        nothing = np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.uint64)
        self._nothing = _Drawn(no_rows(schema), *nothing)
        self._pieces: deque[_Drawn] = deque()
        self._seen = np.zeros(2, np.uint64)
        self._most_draws = np.full(2, 2**64 - 1, np.uint64)
        self._sizes = np.zeros(2)

    def add(self, batch: Batch) -> None:
        rows_before, sides = int(self._seen.sum()), _is_above_zero(batch).view(np.uint8)
        kept, draws = np.empty(len(batch), np.int64), np.empty(len(batch), np.uint64)
        if not (count := _draw(sides, self._seen, self._most_draws, kept, draws)):
            return
        kept = kept[:count]
        self._hold(_Drawn(batch.take(kept), rows_before + kept, sides[kept], draws[:count].copy()))
        while (is_full := self._sizes > _MAX_NUMBERS / self._ranks.size).any():
            if not self._most_draws[is_full].all():
                return  # Each side keeps its first row, however long.
            self._most_draws[is_full] >>= np.uint64(1)
            self._sizes[:] = 0
            # One by one, so that the rows are not held twice.
            for _ in range(len(self._pieces)):
                piece = self._pieces.popleft()
                kept = np.flatnonzero(piece.draws <= self._most_draws[piece.sides])
                if len(kept) == len(piece.rows):
                    self._hold(piece)
                elif len(kept):
                    self._hold(_Drawn(piece.rows.take(kept), *(array[kept] for array in piece[1:])))

    def finish(self) -> Sample:
        """All ranks call it together."""
        rows, *others = zip(*self._pieces or [self._nothing], strict=True)
        whole = _Drawn(Batch.join(rows), *map(np.concatenate, others))
        self._pieces = deque([whole])
        counts = self._seen / np.maximum(np.bincount(whole.sides, minlength=2), 1)
        places = (whole.numbers + 0.5) / max(self._seen.sum(), 1)
        if self._ranks.size == 1:
            return Sample(whole.rows, counts[whole.sides], places)
        counts, places = (
            self._ranks.all_gather("a sample", x) for x in (counts[whole.sides], places)
        )
        order = places.argsort(kind="stable")
        return Sample(gathered(whole.rows, self._ranks).take(order), counts[order], places[order])

    def _hold(self, piece: _Drawn) -> None:
        self._pieces.append(piece)
        self._sizes += np.bincount(piece.sides, np.diff(piece.rows.offsets) + self._row_size, 2)


@kernel_holding_gil
def _draw(sides: Array, seen: Array, most_draws: Array, kept: Array, draws: Array) -> int:
    """List the rows to keep, and return their number."""
    count = 0
    for row in range(len(sides)):
        # Multiples of the golden ratio spread evenly over any stretch, and follow no period.
        draw = seen[sides[row]] * GOLDEN
        seen[sides[row]] += np.uint64(1)
        kept[count], draws[count] = row, draw
        count += draw <= most_draws[sides[row]]
    return count


def _is_above_zero(batch: Batch) -> Array:
    """Whether each row has a label above 0."""
    is_above: Array = batch.labels > 0
    return is_above if is_above.ndim == 1 else np.asarray(is_above.any(1))


def known_times(batch: Batch) -> Array:
    """A row with no time counts as the earliest."""
    assert batch.times is not None
    return np.where(np.isnan(batch.times), -np.inf, batch.times)
