"""Divide a log among ranks, and put their rows into one order that all of them follow.

In that order a rank has the features of its own rows only, but the labels and weights of all. So
every rank counts, judges and stops alike, with no further talk.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import ELSEWHERE, Batch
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

_ROWS_PER_RANK = 4096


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


def in_common(
    batches: Iterable[Batch],
    counts: Sequence[int],
    ranks: Ranks,
    schema: Schema,
    *,
    features: bool = False,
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
        own = rows.next(len(places[ranks.rank])) or no_rows(schema)
        before = sum(map(len, places[: ranks.rank]))
        yield _with_others(own, before, ranks, features).take(_order(places))
        starts = ends


def no_rows(schema: Schema) -> Batch:
    """A batch whose arrays have the shapes of the other ranks'."""
    labels = np.empty((0, len(schema.labels)) if len(schema.labels) > 1 else 0)
    return replace(Batch.empty(), labels=labels, bases=np.empty(0) if schema.offset else None)


def _order(places: list[Array]) -> Array:
    return np.concatenate(places).argsort(kind="stable")


def _with_others(own: Batch, before: int, ranks: Ranks, features: bool) -> Batch:
    """All ranks' rows, rank after rank. Earlier ranks have `before` rows."""
    lengths = np.diff(own.offsets) if features else np.ones(len(own))
    bases = np.zeros(len(own)) if own.bases is None else own.bases
    table = np.column_stack([lengths, own.weights, bases, own.labels])
    rows = ranks.all_gather("the next rows", table)
    lengths, weights = rows[:, 0].astype(np.int64), rows[:, 1]
    labels = rows[:, 3:].reshape(len(rows), *own.labels.shape[1:])
    columns = own.fields, own.ids, own.values
    if features:
        fields, ids, values = (ranks.all_gather("a sample", column) for column in columns)
    else:
        lengths[before : before + len(own)] = np.diff(own.offsets)
        margins = before, len(rows) - before - len(own)
        fields, ids, values = (np.pad(x, margins, constant_values=ELSEWHERE) for x in columns)
    targets = labels, weights, None if own.bases is None else rows[:, 2]
    return Batch(np.append(0, lengths.cumsum()), fields, ids, values, *targets)
