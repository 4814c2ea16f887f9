"""Divide a log among ranks, and put their rows into one order that all of them follow.

In that order a rank has the features of its own rows only, but the labels and weights of all. So
every rank counts, judges and stops alike, with no further talk.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import BadRow, Cells
from manyhot.data.features.labels import LabelReader
from manyhot.data.features.schema import Schema
from manyhot.data.formats.chunks import Chunk, Reading, is_fair
from manyhot.data.formats.reader import read_chunks
from manyhot.data.log import Log, Result
from manyhot.data.rows import RowStream
from manyhot.data.selection import Selection
from manyhot.errors import InputError
from manyhot.ranks import Ranks

# Ranks exchange about this many rows' labels at a time.
_ROWS_PER_PIECE = 32768

# A rank's next rows, if it has any, and for each rank the places of its rows in the common order.
_Piece = tuple[Batch | None, list[Array]]


class RankShare(Log):
    """One rank's rows.

    Whole files are dealt where their order is free and they divide evenly enough. Otherwise the
    ranks take turns: at the blocks of a large file, which each reads alone, or else at rows.
    """

    def __init__(self, log: Log, ranks: Ranks, *, keep_order: bool) -> None:
        vars(self).update(vars(log))
        self._whole = log
        self._rank, self._stride = ranks.rank, ranks.size
        self._has_dealt_chunks = False
        loads, own = [0] * ranks.size, []
        for place in sorted(range(len(log.sources)), key=lambda i: -log.sources[i].size):
            rank = loads.index(min(loads))
            loads[rank] += log.sources[place].size
            own += [place] * (rank == ranks.rank)
        if not keep_order and is_fair(loads):
            self.sources = [log.sources[place] for place in sorted(own)]
            self._rank, self._stride = 0, 1

    def map(
        self,
        schema: Schema,
        labels: LabelReader | None,
        keep: Sequence[str],
        work: Callable[[Cells, Batch], Result],
    ) -> Iterator[Result]:
        try:
            yield from super().map(schema, labels, keep, work)
        except InputError:
            if self._has_dealt_chunks:
                # Only a reading from the start knows the number of the faulty record.
                for _ in self._whole.read(schema, labels, keep):
                    pass
            raise

    def chunks(self, selection: Selection) -> Iterator[Chunk]:
        reading = Reading(selection, self.options, self.threads, self._rank, self._stride)
        if self.options.max_bad_rows:
            # Skipped records are shown with their numbers.
            reading = replace(reading, rank=0, ranks=1)
        passed = 0
        for chunk in read_chunks(self.sources, reading):
            self._has_dealt_chunks |= chunk.is_dealt
            if chunk.is_dealt or self._stride == 1:
                yield chunk
                continue
            pieces: list[Cells | BadRow] = []
            for cells in chunk.split():
                if isinstance(cells, BadRow):
                    pieces += [cells] if self._rank == 0 else []
                    continue
                own = slice((self._rank - passed) % self._stride, None, self._stride)
                passed += len(cells)
                if len(records := cells.records[own]):
                    spans = np.ascontiguousarray(cells.spans[own])
                    pieces.append(replace(cells, spans=spans, records=records))
            yield Chunk(pieces.copy)


def share_of(log: Log, ranks: Ranks, *, keep_order: bool) -> Log:
    return RankShare(log, ranks, keep_order=keep_order) if ranks.size > 1 else log


def in_common(
    batches: Iterable[Batch],
    counts: Sequence[int] | None,
    ranks: Ranks,
    schema: Schema,
    *,
    features: bool = False,
) -> Iterator[Batch]:
    """All ranks' rows. Those that were dealt in turn come in their first order.

    If rank r is known to have `counts[r]`, they are mixed so that all run out together. With
    `features`, every rank gets all.
    """
    if ranks.size == 1:
        yield from batches
        return
    rows = RowStream(batches)
    pieces = _as_read(rows, ranks) if counts is None else _as_counted(rows, counts, ranks)
    for own, places in pieces:
        order = np.concatenate(places).argsort(kind="stable")
        before = sum(map(len, places[: ranks.rank]))
        own = replace(own or no_rows(schema), times=None)
        if features:
            yield gathered(own, ranks).take(order)
        else:
            yield _with_others(own, before, order, ranks)


def next_on_all(ranks: Ranks, read: Callable[[], Batch | None]) -> tuple[Batch | None, list[int]]:
    """This rank's next rows, and how many each rank has. A fault of one is raised on all."""
    found = []

    def count() -> int:
        found.append(read())
        return len(found[0] or ())

    sizes = ranks.run_on_all("reading", count, InputError)
    return found[0], sizes


def _as_read(rows: RowStream, ranks: Ranks) -> Iterator[_Piece]:
    while True:
        own, sizes = next_on_all(ranks, lambda: rows.next(max(_ROWS_PER_PIECE // ranks.size, 1)))
        if not any(sizes):
            return
        yield own, [np.arange(size) for size in sizes]


def _as_counted(rows: RowStream, counts: Sequence[int], ranks: Ranks) -> Iterator[_Piece]:
    pieces = -(-sum(counts) // _ROWS_PER_PIECE)
    starts = [0] * ranks.size
    for piece in range(1, pieces + 1):
        # Row i of n has the place (i + 1/2) / n, and this piece ends at `piece / pieces`.
        ends = [(2 * piece * count + pieces - 1) // (2 * pieces) for count in counts]
        places = [
            (np.arange(start, end) + 0.5) / max(count, 1)
            for start, end, count in zip(starts, ends, counts, strict=True)
        ]
        yield rows.next(len(places[ranks.rank])), places
        starts = ends


def no_rows(schema: Schema) -> Batch:
    """A batch whose arrays have the shapes of the other ranks'."""
    labels = np.empty((0, len(schema.labels)) if len(schema.labels) > 1 else 0)
    bases, times = (np.empty(0) if x else None for x in (schema.offset, schema.clock))
    return replace(Batch.empty(), labels=labels, bases=bases, times=times)


def gathered(own: Batch, ranks: Ranks) -> Batch:
    """The rows of rank after rank, with all their features."""
    if ranks.size == 1:
        return own
    arrays = vars(own) | {"offsets": np.diff(own.offsets), "labels": own.labels.astype(float)}
    every = {name: ranks.all_gather("a sample", x) for name, x in arrays.items() if x is not None}
    return Batch(**every | {"offsets": np.append(0, every["offsets"].cumsum())})


def dealt(rows: Batch, ranks: Ranks) -> Batch:
    """Rows that every rank has, as if the ranks had read them in turn."""
    if ranks.size == 1:
        return rows
    is_own = np.arange(len(rows)) % ranks.size == ranks.rank
    own = rows.take(np.flatnonzero(is_own))
    offsets = np.append(0, (np.diff(rows.offsets) * is_own).cumsum())
    features = own.fields, own.ids, own.values
    return Batch(offsets, *features, rows.labels, rows.weights, rows.bases, is_own, rows.times)


def _with_others(own: Batch, before: int, order: Array, ranks: Ranks) -> Batch:
    """All ranks' rows. `order` takes them from rank after rank, where ours come after `before`."""
    own_bases = np.zeros(len(own)) if own.bases is None else own.bases
    table = np.column_stack([own.weights, own_bases, own.labels])
    rows = ranks.all_gather("the next rows", table)[order]
    labels = rows[:, 2:].reshape(len(rows), *own.labels.shape[1:]).copy()
    bases = None if own.bases is None else rows[:, 1].copy()
    is_own = (order >= before) & (order < before + len(own))
    offsets = own.offsets[np.append(0, is_own.cumsum())]
    return Batch(offsets, own.fields, own.ids, own.values, labels, rows[:, 0].copy(), bases, is_own)
