"""Read Parquet."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from manyhot.data.cells import Cells
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.streams import seekable
from manyhot.data.selection import Layout
from manyhot.errors import InputError

# Decoding is about half of the work, so one thread at it keeps up with a few others.
_LEAST_THREADS_TO_DECODE_BY_COLUMN = 4


def is_parquet(magic: bytes) -> bool:
    """After its magic word, Parquet goes on with a control byte where a header has none."""
    return magic.startswith(b"PAR1") and magic[4:5] < b" " and magic[4:5] not in b"\t\r\n"


def read_parquet(content: IO[bytes], source: str, reading: Reading) -> Iterator[Chunk]:
    # Arrow is slow to import, and text does without it.
    import pyarrow.parquet as pq

    from manyhot.data.formats.arrow import rows_per_block

    # Parquet keeps its index at the end.
    with seekable(content) as whole, _naming_damage(source):
        # Without these two settings the reader holds the whole file, or a whole row group.
        file = pq.ParquetFile(
            whole, pre_buffer=False, buffer_size=1 << 16, page_checksum_verification=True
        )
        header, types = file.schema_arrow.names, file.schema_arrow.types
        places = reading.selection.locate(Layout("table", tuple(header)), source)
        stored = {name: header[place] for name, place in places.items()}
        size = rows_per_block([types[place] for place in places.values()])
        # Some writers leave the footer's own count of rows at 0.
        counts = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        rows, done = sum(counts), 0
        by_column = reading.threads >= _LEAST_THREADS_TO_DECODE_BY_COLUMN
        for block in file.iter_batches(size, columns=[*{*stored.values()}], use_threads=by_column):
            share = (done + len(block)) / rows
            yield Chunk(partial(_split, block, stored, source, done + 1, share))
            done += len(block)


def _split(
    block: Any, stored: dict[str, str], source: str, first_record: int, share: float
) -> list[Cells]:
    from manyhot.data.formats.arrow import arrow_cells

    with _naming_damage(source):
        columns = {name: block[stored[name]] for name in stored}
        return [arrow_cells(columns, source, first_record=first_record, share_read=share)]


@contextlib.contextmanager
def _naming_damage(source: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except pa.ArrowException as error:
        raise InputError(f"{source} is truncated or damaged: {error}") from None
