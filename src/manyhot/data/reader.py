"""Read several inputs, of any format, as one run of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from manyhot.data.cells import Cells
from manyhot.data.delimited import TextOptions, read_delimited
from manyhot.data.selection import Selection
from manyhot.data.source import Source


def read_cells(
    sources: Sequence[Source], selection: Selection, options: TextOptions, *, skip_empty: bool
) -> Iterator[Cells]:
    """Each block's `share_read` is of all the sources together."""
    total, done = max(sum(source.size for source in sources), 1), 0
    for source in sources:
        with source.open() as (magic, content):
            # After its magic word, Parquet goes on with a control byte where a header has none.
            if magic.startswith(b"PAR1") and magic[4:5] < b" " and magic[4:5] not in b"\t\r\n":
                from manyhot.data.parquet import read_parquet  # Arrow is slow to import.

                blocks = read_parquet(content, source.name, selection)
            else:
                blocks = read_delimited(
                    content, source.name, selection, options, skip_empty=skip_empty
                )
            for cells in blocks:
                share = cells.share_read or source.share_read
                yield replace(cells, share_read=(done + share * source.size) / total)
        done += source.size
