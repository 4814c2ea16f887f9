"""Read Parquet."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from manyhot.data.cells import Cells
from manyhot.data.selection import Layout, Selection
from manyhot.errors import InputError


def is_parquet(magic: bytes) -> bool:
    """After its magic word, Parquet goes on with a control byte where a header has none."""
    return magic.startswith(b"PAR1") and magic[4:5] < b" " and magic[4:5] not in b"\t\r\n"


def read_parquet(content: IO[bytes], source: str, selection: Selection) -> Iterator[Cells]:
    # Arrow is slow to import, and text does without it.
    import pyarrow as pa
    import pyarrow.parquet as pq

    from manyhot.data.formats.arrow import arrow_cells, rows_per_block

    with contextlib.ExitStack() as stack:
        if not content.seekable():
            # Parquet keeps its index at the end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content, copy)
            content = copy
        try:
            # Without these two settings the reader holds the whole file, or a whole row group.
            file = pq.ParquetFile(
                content, pre_buffer=False, buffer_size=1 << 16, page_checksum_verification=True
            )
            header, types = file.schema_arrow.names, file.schema_arrow.types
            places = selection.locate(Layout("table", tuple(header)), source)
            stored = {name: header[place] for name, place in places.items()}
            size = rows_per_block([types[place] for place in places.values()])
            done = 0
            for block in file.iter_batches(size, columns=[*{*stored.values()}], use_threads=False):
                columns = {name: block[stored[name]] for name in stored}
                share = (done + len(block)) / file.metadata.num_rows
                yield arrow_cells(columns, source, first_record=done + 1, share_read=share)
                done += len(block)
        except pa.ArrowException as error:
            raise InputError(f"{source} is truncated or damaged: {error}") from None
