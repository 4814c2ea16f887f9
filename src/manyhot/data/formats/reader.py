"""Read several inputs, of any format, as one run of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

from manyhot.data.cells import Cells
from manyhot.data.formats.delimited import read_delimited
from manyhot.data.formats.source import Source
from manyhot.data.formats.sparse_text import detect_format, read_sparse
from manyhot.data.formats.text import TextOptions, open_text
from manyhot.data.selection import Selection


def read_cells(
    sources: Sequence[Source], selection: Selection, options: TextOptions, *, skip_empty: bool
) -> Iterator[Cells]:
    """Each block's `share_read` is of all the sources together."""
    total, done = max(sum(source.size for source in sources), 1), 0
    for source in sources:
        with source.open() as (magic, content):
            for cells in _read_one(magic, content, source.name, selection, options, skip_empty):
                share = (done + (cells.share_read or source.share_read) * source.size) / total
                yield replace(cells, share_read=share, date_order=options.dates)
        done += source.size


def _read_one(
    magic: bytes,
    content: IO[bytes],
    source: str,
    selection: Selection,
    options: TextOptions,
    skip_empty: bool,
) -> Iterator[Cells]:
    # After its magic word, Parquet goes on with a control byte where a header has none.
    if magic.startswith(b"PAR1") and magic[4:5] < b" " and magic[4:5] not in b"\t\r\n":
        from manyhot.data.formats.parquet import read_parquet  # Arrow is slow to import.

        return read_parquet(content, source, selection)
    head, blocks = open_text(content, source, options.encoding)
    format_ = options.format or detect_format(head, selection)
    if format_ == "table":
        return read_delimited(head, blocks, source, selection, options, skip_empty=skip_empty)
    return read_sparse(head, blocks, source, selection, format_)
