"""Divide a log among ranks, and put their rows into one order that all of them follow.

In that order a rank has the features of its own rows only, but the labels and weights of all. So
every rank counts, judges and stops alike, with no further talk.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.data.rows import RowStream
from manyhot.data.selection import Selection
from manyhot.ranks import Ranks
from manyhot.training.hold_out import HoldOut

# The field of the one feature that stands in for those of another rank's row.
ELSEWHERE = -1
_ROWS_PER_RANK = 4096
_MOST_OVER_FAIR = 1.5
_NO_ROWS = Batch(np.zeros(1, "i8"), *(np.empty(0, kind) for kind in ("i4", "i8", "f4", "f8", "f8")))


class Portion(Log):
    """One rank's rows: whole files where those divide evenly enough, or else every n-th row."""

    def __init__(self, log: Log, ranks: Ranks, *, keep_order: bool) -> None:
        log._begun = None
        vars(self).update(vars(log))
        self._rank, self._stride = ranks.rank, ranks.size
        loads, own = [0] * ranks.size, []
        for place in sorted(range(len(log.sources)), key=lambda i: -log.sources[i].size):
            rank = loads.index(min(loads))
            loads[rank] += log.sources[place].size
            own += [place] * (rank == ranks.rank)
        if not keep_order and max(loads) * ranks.size <= _MOST_OVER_FAIR * sum(loads):
            self.sources = [log.sources[place] for place in sorted(own)]
            self._rank, self._stride = 0, 1

    def blocks(self, selection: Selection, *, skip_empty: bool) -> Iterator[Cells]:
        passed = 0
        for cells in super().blocks(selection, skip_empty=skip_empty):
            own = slice((self._rank - passed) % self._stride, None, self._stride)
            passed += len(cells)
            if len(records := cells.records[own]):
                yield replace(cells, spans=np.ascontiguousarray(cells.spans[own]), records=records)


class SharedHoldOut(HoldOut):
    """It holds out the highest rows of all ranks, once each has ranked its own."""

    def __init__(self, text: str, schema: Schema, seed: int, ranks: Ranks) -> None:
        super().__init__(text, schema, seed)
        self._ranks, self._by_place = ranks, text == "time"
        if ranks.rank:
            self._random = np.random.default_rng([seed % 2**64, 2, ranks.rank])

    def rank(self, cells: Cells, kept: Array) -> Array:
        return self._among_all(super().rank(cells, kept))

    def threshold(self) -> float:
        self._rows = self._ranks.total(self._rows)
        self._highest = self._ranks.all_gather("the hold-out", self._among_all(self._highest))
        return super().threshold()

    def _among_all(self, priorities: Array) -> Array:
        return priorities * self._ranks.size + self._ranks.rank if self._by_place else priorities


def in_common(
    batches: Iterable[Batch], counts: Sequence[int], ranks: Ranks, *, features: bool = False
) -> Iterator[Batch]:
    """All ranks' rows, of which rank r has `counts[r]`, mixed so that all run out together.

    Rows that were dealt in turn come in their first order. With `features`, every rank gets all.
    """
    if ranks.size == 1:
        yield from batches
        return
    rows, pieces = RowStream(batches), -(-sum(counts) // (_ROWS_PER_RANK * ranks.size))
    starts = [0] * ranks.size
    for piece in range(1, pieces + 1):
        # Row i of n has the place (i + 1/2) / n, and this piece ends at `piece / pieces`.
        ends = [(2 * piece * count + pieces - 1) // (2 * pieces) for count in counts]
        places = [
            (np.arange(start, end) + 0.5) / max(count, 1)
            for start, end, count in zip(starts, ends, counts, strict=True)
        ]
        own = rows.next(len(places[ranks.rank])) or _NO_ROWS
        before = sum(map(len, places[: ranks.rank]))
        yield _with_others(own, before, ranks, features).take(_order(places))
        starts = ends


def own_rows(batch: Batch) -> tuple[Array, Batch]:
    """Which rows of a batch in common are this rank's, and those rows."""
    is_own = np.ones(len(batch), bool)
    is_own[batch.offsets.searchsorted(np.flatnonzero(batch.fields == ELSEWHERE), "right") - 1] = 0
    chosen = np.flatnonzero(is_own)
    return chosen, batch.take(chosen)


def _order(places: list[Array]) -> Array:
    return np.concatenate(places).argsort(kind="stable")


def _with_others(own: Batch, before: int, ranks: Ranks, features: bool) -> Batch:
    """All ranks' rows, rank after rank. Earlier ranks have `before` rows."""
    lengths = np.diff(own.offsets) if features else np.ones(len(own))
    rows = ranks.all_gather("the next rows", np.stack([own.labels, own.weights, lengths], 1))
    labels, weights, lengths = rows[:, 0], rows[:, 1], rows[:, 2].astype(np.int64)
    columns = own.fields, own.ids, own.values
    if features:
        fields, ids, values = (ranks.all_gather("a sample", column) for column in columns)
    else:
        lengths[before : before + len(own)] = np.diff(own.offsets)
        margins = before, len(rows) - before - len(own)
        fields, ids, values = (np.pad(x, margins, constant_values=ELSEWHERE) for x in columns)
    return Batch(np.append(0, lengths.cumsum()), fields, ids, values, labels, weights)
