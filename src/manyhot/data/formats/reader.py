"""The table of input formats, and the reading of several inputs as one run of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO

from manyhot.data.cells import Cells
from manyhot.data.formats import parquet
from manyhot.data.formats.delimited import read_delimited
from manyhot.data.formats.header import find_header, first_lines
from manyhot.data.formats.source import Source
from manyhot.data.formats.sparse_text import LIBFFM, LIBSVM, SLOT, VW
from manyhot.data.formats.text import Text, open_text
from manyhot.data.options import InputOptions
from manyhot.data.selection import Selection
from manyhot.errors import InputError


@dataclass(frozen=True)
class BinaryFormat:
    """A format that its first bytes give away."""

    starts_with: Callable[[bytes], bool]
    read: Callable[[IO[bytes], str, Selection], Iterator[Cells]]


@dataclass(frozen=True)
class TextFormat:
    """A format that `--format` names, or that a file's first lines look like."""

    looks_like: Callable[[list[bytes]], bool]
    read: Callable[[Text, Selection], Iterator[Cells]]


BINARY_FORMATS = (BinaryFormat(parquet.is_parquet, parquet.read_parquet),)
# They are tried in this order.
TEXT_FORMATS = {
    "vw": TextFormat(VW.looks_like, VW.read),
    "libffm": TextFormat(LIBFFM.looks_like, LIBFFM.read),
    "libsvm": TextFormat(LIBSVM.looks_like, LIBSVM.read),
    "slot": TextFormat(SLOT.looks_like, SLOT.read),
    "table": TextFormat(lambda _: True, read_delimited),
}


def check_format(name: str | None) -> None:
    if name is not None and name not in TEXT_FORMATS:
        raise InputError(f"--format takes {', '.join(TEXT_FORMATS)}, not {name!r}")


def read_cells(
    sources: Sequence[Source], selection: Selection, options: InputOptions
) -> Iterator[Cells]:
    """The blocks of all the sources. Each one's `share_read` is of all of them together."""
    total = max(sum(source.size for source in sources), 1)
    done = 0
    for source in sources:
        with source.open() as (magic, content):
            for cells in _read_one(magic, content, source.name, selection, options):
                share = (done + (cells.share_read or source.share_read) * source.size) / total
                yield replace(cells, share_read=share, date_order=options.dates)
        done += source.size


def _read_one(
    magic: bytes, content: IO[bytes], source: str, selection: Selection, options: InputOptions
) -> Iterator[Cells]:
    for binary in BINARY_FORMATS:
        if binary.starts_with(magic):
            return binary.read(content, source, selection)
    text = open_text(content, source, options)
    name = options.format or _text_format(text.head, selection)
    return TEXT_FORMATS[name].read(text, selection)


def _text_format(head: bytes, selection: Selection) -> str:
    """A trained model's files are in its format, and the first lines tell for a new one."""
    lines = [line for line in first_lines(head) if line.strip() and not line.startswith(b"#")]
    seems = next(name for name, format_ in TEXT_FORMATS.items() if format_.looks_like(lines))
    trained = selection.layout.format if selection.layout else None
    if seems == trained:
        return seems
    header = find_header(head, selection)
    if header and len(header.names) > 1 and selection.matches(header.names) > 1:
        return "table"
    return trained or seems
