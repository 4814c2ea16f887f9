"""The table of input formats, and the reading of several inputs as one run of rows."""

import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from manyhot.data.cells import BadRow, Cells
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.delimited import read_delimited
from manyhot.data.formats.header import find_header, first_lines
from manyhot.data.formats.json_lines import looks_like_json, read_json_lines
from manyhot.data.formats.source import Content, Source
from manyhot.data.formats.sparse_text import LIBFFM, LIBSVM, SLOT, VW, has_bandit_labels
from manyhot.data.formats.text import Text, open_text
from manyhot.errors import InputError


@dataclass(frozen=True)
class TextFormat:
    """A format that `--format` names, or that a file's first lines look like.

    Attributes:
        looks_like: judges those lines, and the label's name if the user has given one.
        is_unmistakable: whether that is enough, whatever format the model was trained on.
    """

    looks_like: Callable[[list[bytes], str | None], bool]
    read: Callable[[Text, Reading], Iterator[Chunk]]
    is_unmistakable: bool = False


# Readers by a file's first bytes. They are named, since Arrow is slow to import and text does
# without it. After its magic word, Parquet goes on with a control byte where a header has none.
BINARY_FORMATS = {
    rb"PAR1[\x00-\x08\x0b\x0c\x0e-\x1f]": "manyhot.data.formats.parquet:read_parquet",
    rb"ARROW1\0\0": "manyhot.data.formats.arrow_ipc:read_ipc_file",
    rb"\xff{4}": "manyhot.data.formats.arrow_ipc:read_ipc_stream",
}
# Formats that are refused by name, by their first bytes.
_UNREAD_FORMATS = {
    rb"ORC[\x00-\x08\x0a\x11]": "ORC",
    rb"Obj\x01[\x00-\x1f]": "Avro",
    rb"FEA1\0": "Feather of version 1",
    rb"SQLite for": "an SQLite database",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\x89HDF": "HDF5",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
}
# They are tried in this order.
TEXT_FORMATS = {
    "jsonl": TextFormat(looks_like_json, read_json_lines, is_unmistakable=True),
    "vw": TextFormat(VW.looks_like, VW.read),
    "libffm": TextFormat(LIBFFM.looks_like, LIBFFM.read),
    "libsvm": TextFormat(LIBSVM.looks_like, LIBSVM.read),
    "slot": TextFormat(SLOT.looks_like, SLOT.read),
    "table": TextFormat(lambda *_: True, read_delimited),
}


def check_format(name: str | None) -> None:
    if name is not None and name not in TEXT_FORMATS:
        raise InputError(f"--format takes {', '.join(TEXT_FORMATS)}, not {name!r}")


def read_chunks(sources: Sequence[Source], reading: Reading) -> Iterator[Chunk]:
    """The chunks of all the sources. Their cells' `share_read` is of all of them together."""
    selection = reading.selection
    selection.chosen = reading.options.column_names
    total = max(sum(source.size for source in sources), 1)
    done = 0
    for source in sources:
        selection.enter_folders(source.folder_columns, source.offered_columns)
        with source.open() as content:
            for chunk in _read_one(content, reading):
                place = _Place(done / total, source.size / total, source.share_read)
                finish = partial(_in_log, chunk, place, selection.constants, reading)
                yield Chunk(finish, chunk.is_dealt)
        done += source.size


class _Place(NamedTuple):
    """Shares of the log: before a chunk's source, and in it. `within` is of the source's bytes."""

    before: float
    source: float
    within: float


def _in_log(
    chunk: Chunk, place: _Place, constants: Mapping[str, str], reading: Reading
) -> Iterator[Cells | BadRow]:
    """The chunk's cells, with what its reader does not know."""
    for piece in chunk.split():
        if isinstance(piece, Cells):
            share = place.before + place.source * (piece.share_read or place.within)
            piece = replace(piece, share_read=share, date_order=reading.options.dates)
            piece = piece.with_decimal_mark(reading.decimal)
            if constants:
                piece = piece.with_constants(constants)
        yield piece


def _read_one(content: Content, reading: Reading) -> Iterator[Chunk]:
    if not content.magic and content.source.may_be_empty:
        return iter(())
    for start, reader in BINARY_FORMATS.items():
        if re.match(start, content.magic):
            chunks: Iterator[Chunk] = pkgutil.resolve_name(reader)(content, reading)
            return chunks
    for start, what in _UNREAD_FORMATS.items():
        if re.match(start, content.magic):
            raise InputError(f"{content.source.name} is {what}; save its rows as Parquet or CSV")
    text = open_text(content, reading)
    name = reading.options.format or _text_format(text.head, reading)
    if reading.options.format in (None, "vw") and has_bandit_labels(text.head):
        raise InputError(
            f"{text.source} is Vowpal Wabbit's text for contextual bandits, whose labels are "
            "action:cost:probability; write the action as a feature, and its reward as the label"
        )
    return TEXT_FORMATS[name].read(text, reading)


def _text_format(head: bytes, reading: Reading) -> str:
    """A trained model's files are in its format, and the first lines tell for a new one."""
    selection, options = reading.selection, reading.options
    if options.separator is not None:
        return "table"
    lines = [line for line in first_lines(head) if line.strip() and not line.startswith(b"#")]
    label = next(iter(selection.labels), None)
    seems = next(name for name, x in TEXT_FORMATS.items() if x.looks_like(lines, label))
    trained = selection.layout.format if selection.layout else None
    if seems == trained or TEXT_FORMATS[seems].is_unmistakable:
        return seems
    header = find_header(head, selection, options)
    if header and len(header.names) > 1 and selection.matches(header.names) > 1:
        return "table"
    return trained or seems
