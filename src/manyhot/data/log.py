"""A log: input files, and the pipeline that turns them into batches."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from manyhot.data.background import in_parallel
from manyhot.data.batch import Batch
from manyhot.data.buffers import release_buffers
from manyhot.data.cells import BadRow, Cells
from manyhot.data.features.encoder import Encoder
from manyhot.data.features.labels import LabelReader
from manyhot.data.features.schema import Schema
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.folders import find_sources
from manyhot.data.formats.reader import check_format, read_chunks
from manyhot.data.formats.source import STANDARD_INPUT, Source
from manyhot.data.options import InputOptions, ThreadOptions
from manyhot.data.selection import Selection
from manyhot.errors import InputError
from manyhot.options import as_names, check_ranges
from manyhot.ranks import Ranks
from manyhot.threads import usable_cores

Result = TypeVar("Result")
# Each holds about 10 MB, and more of them would only wait for the file and for Python.
_MAX_THREADS = 16
_BAD_ROWS_SHOWN = 5


class BadRows:
    """The malformed rows that one reading has skipped. One more than are `allowed` stops it.

    Attributes:
        first: what was wrong with the first few.
    """

    def __init__(self, allowed: int = 0) -> None:
        self.allowed = allowed
        self.count = 0
        self.first: list[str] = []

    def without(self, pieces: Iterable[Result | BadRow]) -> Iterator[Result]:
        for piece in pieces:
            if isinstance(piece, BadRow):
                self.add(piece.rows, [str(piece)])
            else:
                yield piece

    def add(self, count: int, messages: list[str]) -> None:
        self.count += count
        self.first = [*self.first, *messages][:_BAD_ROWS_SHOWN]
        if self.count <= self.allowed:
            return
        if not self.allowed:
            raise InputError(messages[-1])
        raise InputError(f"more rows are bad than --max-bad-rows {self.allowed}; {messages[-1]}")


class Log:
    """Files, or a stream, read as one run of rows. Nothing is read until it is asked for.

    Attributes:
        unread_columns: those that the files of the latest `read` have besides the model's.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        options: InputOptions | None = None,
        threads: int | None = None,
    ) -> None:
        check_ranges(ThreadOptions(threads=threads))
        self.threads = threads or usable_cores()
        self.options = options or InputOptions()
        check_format(self.options.format)
        if list(paths).count(STANDARD_INPUT) > 1:
            raise InputError("standard input can be read only once, but - is named twice")
        self._take(find_sources(paths))
        self.unread_columns: dict[str, None] = {}
        self._readings = [BadRows()]

    def keep_only(self, places: Sequence[int]) -> None:
        """Keep just the sources at these places, in this order."""
        self._take([self.sources[place] for place in places])

    def _take(self, sources: list[Source]) -> None:
        self.sources = sources
        others = f" (and {len(self.sources) - 1} more)" if len(self.sources) > 1 else ""
        self.name = self.sources[0].name + others if self.sources else "the input"
        self.is_stream = any(source.is_stream for source in self.sources)

    @property
    def bad_rows(self) -> BadRows:
        """What was skipped by the reading that went furthest, of this log or of a copy."""
        return max(self._readings, key=lambda found: found.count)

    def add_up_bad_rows(self, ranks: Ranks) -> None:
        """Once each rank has read its share, count what all have skipped against the limit."""
        if ranks.size == 1 or not self.options.max_bad_rows:
            return
        own = self._readings[-1]
        self._readings.append(total := BadRows(own.allowed))
        for count, first in ranks.gather("the bad rows", [own.count, own.first]):
            total.add(count, first)

    def read(
        self, schema: Schema, labels: LabelReader | None = None, keep: Sequence[str] = ()
    ) -> Iterator[tuple[Cells, Batch]]:
        """Each block of cells with its batch, in order, whatever the number of threads.

        `keep` names columns that the cells are to hold besides the model's.
        """
        return self.map(schema, labels, keep, lambda cells, batch: (cells, batch))

    def map(
        self,
        schema: Schema,
        labels: LabelReader | None,
        keep: Sequence[str],
        work: Callable[[Cells, Batch], Result],
    ) -> Iterator[Result]:
        """`work(cells, batch)` for each pair that `read` gives, in that order.

        `work` runs on the reading threads, several at once and ahead of the caller, so it must
        be safe for that. Its errors are raised here, in their turn.
        """
        others = [*schema.names, *as_names(schema.offset), *keep]
        selection = schema.selection(labelled=labels is not None, others=others)
        self.unread_columns = selection.unread
        self._readings.append(bad_rows := BadRows(self.options.max_bad_rows))
        encoder = Encoder(schema, labels)

        def expand(chunk: Chunk) -> Iterator[Result | BadRow]:
            for piece in chunk.split():
                for pair in [piece] if isinstance(piece, BadRow) else encoder.encode_rows(piece):
                    yield pair if isinstance(pair, BadRow) else work(*pair)

        return bad_rows.without(self._expanded(self.chunks(selection), expand))

    def blocks(self, selection: Selection) -> Iterator[Cells]:
        """The cells alone, on the caller's thread."""
        alone = copy.copy(self)
        alone.threads = 1
        pieces = (piece for chunk in alone.chunks(selection) for piece in chunk.split())
        return BadRows(self.options.max_bad_rows).without(pieces)

    def survey(self, selection: Selection, work: Callable[[Cells], Result]) -> Iterator[Result]:
        """`work` on each of the `blocks`, in order, and on the reading threads."""

        def expand(chunk: Chunk) -> Iterator[Result | BadRow]:
            return (piece if isinstance(piece, BadRow) else work(piece) for piece in chunk.split())

        self._readings.append(bad_rows := BadRows(self.options.max_bad_rows))
        return bad_rows.without(self._expanded(self.chunks(selection), expand))

    def chunks(self, selection: Selection) -> Iterator[Chunk]:
        return read_chunks(self.sources, Reading(selection, self.options, self.threads))

    def _expanded(
        self, chunks: Iterator[Chunk], expand: Callable[[Chunk], Iterator[Result]]
    ) -> Iterator[Result]:
        try:
            if self.threads > 1:
                yield from in_parallel(chunks, expand, min(self.threads, _MAX_THREADS))
            else:
                yield from itertools.chain.from_iterable(map(expand, chunks))
        finally:
            release_buffers()

    def repeatable(self, most_bytes: int | None = None) -> "Log":
        """The same log, whose reading does not use it up, unless a stream passes `most_bytes`."""
        other = copy.copy(self)
        other.sources = [source.repeatable(most_bytes) for source in self.sources]
        return other

    @property
    def can_repeat(self) -> bool:
        return all(source.can_repeat for source in self.sources)

    def has_weights(self, schema: Schema) -> bool:
        return schema.weight is not None or schema.trials is not None

    def share_read(self, cells: Cells) -> float | None:
        return None if self.is_stream else cells.share_read

    def no_rows(self) -> InputError:
        return InputError(f"{self.name} has no rows")
