"""A log: input files, and the pipeline that turns them into batches."""

import copy
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.declared import Declared
from manyhot.data.features.encoder import Encoder
from manyhot.data.features.inference import SAMPLE_ROWS, infer_schema
from manyhot.data.features.labels import infer_classes
from manyhot.data.features.schema import Schema
from manyhot.data.formats.reader import read_cells
from manyhot.data.formats.source import STANDARD_INPUT, find_sources
from manyhot.data.formats.text import TextOptions
from manyhot.data.selection import Selection
from manyhot.errors import InputError

_MAX_SAMPLE_BYTES = 256 << 20


class Log:
    """A block of cells comes with its batches, in order, whatever the number of threads."""

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        text: TextOptions | None = None,
        threads: int | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"--threads must be at least 1, not {threads}")
        if list(paths).count(STANDARD_INPUT) > 1:
            raise InputError("standard input can be read only once, but - is named twice")
        self.sources = [source for path in paths for source in find_sources(path)]
        others = f" (and {len(self.sources) - 1} more)" if len(self.sources) > 1 else ""
        self.name = self.sources[0].name + others if self.sources else "the input"
        self.threads = threads or os.cpu_count() or 1
        self.is_stream = any(source.is_stream for source in self.sources)
        self._text = text or TextOptions()
        self._selection = Selection(None, None)
        self._begun: Iterator[Cells] | None = None

    @property
    def unread_columns(self) -> list[str]:
        return list(self._selection.unread)

    def infer_schema(self, declared: Declared, keep: Sequence[str] = ()) -> Schema:
        """Look at the first rows. They are kept for the next labelled `read`, as a stream needs.

        `keep` names the columns that this `read` will ask for.
        """
        self._selection = declared.selection()
        self._selection.kept = list(keep)
        blocks = self.blocks(self._selection, skip_empty=True)
        held, rows, size = [], 0, 0
        while rows < SAMPLE_ROWS and size < _MAX_SAMPLE_BYTES and (cells := next(blocks, None)):
            held.append(cells)
            rows, size = rows + len(cells), size + cells.text.nbytes
        if not held:
            raise self.no_rows()
        self._begun = itertools.chain((held.pop(0) for _ in range(len(held))), blocks)
        schema = infer_schema(declared, self._selection, held)
        if declared.loss == "squared" or declared.classes is not None:
            return schema
        # In a log sorted by label, the other class may come much later.
        again = Selection(schema.label, None, layout=schema.layout)
        later = () if self.is_stream else self.again().blocks(again, skip_empty=True)
        classes = infer_classes(schema.label, declared.positive, itertools.chain(held, later))
        return replace(schema, classes=classes)

    def read(
        self, schema: Schema, *, labelled: bool, keep: Sequence[str] = ()
    ) -> Iterator[tuple[Cells, Batch]]:
        """Without labels, a row of empty cells is an example like any other."""
        blocks, self._begun = self._begun, None
        if blocks is None or not {*keep} <= {*self._selection.kept}:
            assert blocks is None or not self.is_stream, "name kept columns to infer_schema"
            wanted = schema.label, schema.weight, [*schema.names, *keep]
            self._selection = Selection(*wanted, labelled=labelled, layout=schema.layout)
            blocks = self.blocks(self._selection, skip_empty=labelled)
        pairs = _encoded(
            in_background(blocks) if self.threads > 1 else blocks,
            Encoder(schema, labelled=labelled),
        )
        return in_background(pairs) if self.threads > 1 else pairs

    def blocks(self, selection: Selection, *, skip_empty: bool) -> Iterator[Cells]:
        return read_cells(self.sources, selection, self._text, skip_empty=skip_empty)

    def again(self) -> "Log":
        """A second reader of the same rows. Call it before reading: it copies streams to disk."""
        other = copy.copy(self)
        other.sources = [source.again() for source in self.sources]
        return other

    def share_read(self, cells: Cells) -> float | None:
        return None if self.is_stream else cells.share_read

    def no_rows(self) -> InputError:
        return InputError(f"{self.name} has no rows")


def _encoded(blocks: Iterable[Cells], encoder: Encoder) -> Iterator[tuple[Cells, Batch]]:
    for cells in blocks:
        done = 0
        for batch in encoder.encode(cells):
            yield cells.slice(done, done + len(batch)), batch
            done += len(batch)
