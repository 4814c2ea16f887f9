"""A log: input files, and the pipeline that turns them into batches."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.delimited import TextOptions
from manyhot.data.encoder import Encoder
from manyhot.data.reader import read_cells
from manyhot.data.schema import SAMPLE_ROWS, Declared, Schema, infer_schema
from manyhot.data.selection import Selection
from manyhot.data.source import STANDARD_INPUT, Source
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
        self.sources = [Source(path) for path in paths]
        others = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
        self.name = self.sources[0].name + others
        self.threads = threads or os.cpu_count() or 1
        self.is_stream = any(source.is_stream for source in self.sources)
        self._text = text or TextOptions()
        self._selection = Selection([])
        self._begun: Iterator[Cells] | None = None

    @property
    def unread_columns(self) -> list[str]:
        return list(self._selection.unread)

    def infer_schema(self, declared: Declared) -> Schema:
        """Look at the first rows. They are kept for the next labelled `read`, as a stream needs."""
        self._selection = declared.selection()
        blocks = read_cells(self.sources, self._selection, self._text, skip_empty=True)
        held, sample, rows, size = [], [], 0, 0
        while rows < SAMPLE_ROWS and size < _MAX_SAMPLE_BYTES and (cells := next(blocks, None)):
            held.append(cells)
            sample.append(cells.slice(0, SAMPLE_ROWS - rows))
            rows, size = rows + len(cells), size + cells.text.nbytes
        if not sample:
            raise self.no_rows()
        self._begun = itertools.chain((held.pop(0) for _ in sample), blocks)
        return infer_schema(declared, self._selection, sample)

    def read(
        self, schema: Schema, *, labelled: bool, keep: Sequence[str] = ()
    ) -> Iterator[tuple[Cells, Batch]]:
        """Without labels, a row of empty cells is an example like any other."""
        blocks, self._begun = self._begun, None
        if blocks is None:
            targets = [
                name for name in (schema.label, schema.weight) if labelled and name is not None
            ]
            self._selection = Selection([*targets, *schema.names, *keep])
            blocks = read_cells(self.sources, self._selection, self._text, skip_empty=labelled)
        pairs = _encoded(
            in_background(blocks) if self.threads > 2 else blocks,
            Encoder(schema, labelled=labelled),
        )
        return in_background(pairs) if self.threads > 1 else pairs

    def share_read(self, cells: Cells) -> float | None:
        return None if self.is_stream else cells.share_read

    def no_rows(self) -> InputError:
        return InputError(f"{self.name} has a header but no rows")


def _encoded(blocks: Iterable[Cells], encoder: Encoder) -> Iterator[tuple[Cells, Batch]]:
    for cells in blocks:
        done = 0
        for batch in encoder.encode(cells):
            yield cells.slice(done, done + len(batch)), batch
            done += len(batch)
