"""What the formats that Arrow reads have in common."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from manyhot.data.cells import Cells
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
    except pa.ArrowException as error:
        raise InputError(f"{source} is truncated or damaged: {error}") from None


def split_block(
    block: Any, columns: Any, source: str, first_record: int, share: float
) -> list[Cells]:
    """The cells of a table or record batch, by its `ArrowColumns`."""
    with naming_damage(source):
        return [columns.cells(block, first_record=first_record, share_read=share)]
