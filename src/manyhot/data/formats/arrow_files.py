"""What the formats that Arrow reads have in common."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from manyhot.data.cells import Cells
from manyhot.data.formats.chunks import Chunk
from manyhot.data.formats.source import Content
from manyhot.errors import InputError


@contextlib.contextmanager
def random_access(content: Content) -> Iterator[Any]:
    """The file itself or else a nameless copy, for a format that keeps its index at the end."""
    if content.is_plain:
        with content.source.open_for_arrow() as file:
            yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(content.stream, copy)
        copy.seek(0)
        yield copy


@contextlib.contextmanager
def naming_damage(source: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{source} is truncated or damaged: {error}") from None


def batch_chunks(
    batch: Any, columns: Any, source: str, done: int, shares: tuple[float, float], is_dealt: bool
) -> Iterator[Chunk]:
    """The blocks of a table or record batch, by its `ArrowColumns`.

    `done` rows of the source come before it, and `shares` of it are read before and after.
    """
    cut = columns.cutter(batch)

    def split(start: int) -> list[Cells]:
        rows = min(columns.block_rows, len(batch) - start)
        share = shares[0] + (shares[1] - shares[0]) * (start + rows) / len(batch)
        with naming_damage(source):
            return [cut(start, rows, done + start + 1, share)]

    for start in range(0, len(batch), columns.block_rows):
        yield Chunk(partial(split, start), is_dealt)
