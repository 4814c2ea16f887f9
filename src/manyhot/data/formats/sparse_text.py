"""Read Vowpal Wabbit, libsvm, libffm and Paddle slot text.

Namespaces, fields and slots that the first rows show get a column each. Later ones share one.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells, cells_of, excerpt
from manyhot.data.formats.header import first_lines
from manyhot.data.formats.text import MAX_RECORD_BYTES, Text, record_fault, too_long
from manyhot.data.kernels import sparse_lines
from manyhot.data.kernels.features import MAX_ROW_FEATURES
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import Layout, Selection
from manyhot.errors import InputError

OTHERS = "all others"
PAIRS = "features"
_DEFAULT_NAMESPACE = "default namespace"
_NAMING_LINES = 1_000
_MAX_NAMED = 256
_CELLS_PER_BLOCK = 1 << 19
_ROOM_FOR_COPIES = 5


_NUMBER = rb"[-+]?[\d.]++(?:[eE][-+]?\d+)?"


@dataclass(frozen=True)
class SparseFormat:
    """One of the four formats.

    Attributes:
        code: what the kernel calls it.
        names: a pattern for the names of the columns besides its `own_columns`.
        line: a pattern for the start of a line.
        shape: a line in words, for messages.
    """

    name: str
    code: int
    own_columns: tuple[str, ...]
    names: bytes | None
    line: bytes
    shape: str

    def looks_like(self, lines: list[bytes]) -> bool:
        if self.code == sparse_lines.VW:
            # A table with bars between its cells matches too, but has no label before a space.
            starts = [re.match(self.line, line) for line in lines]
            return bool(starts and starts[0] and any(start and start[1] for start in starts))
        # A row may hold a label and no features.
        first = next((line for line in lines if not re.fullmatch(_NUMBER, line.strip())), b"")
        return re.match(self.line, first) is not None

    def read(self, file: Text, selection: Selection) -> Iterator[Cells]:
        return _read(file.head, file.blocks, file.source, selection, self)


VW = SparseFormat(
    "vw",
    sparse_lines.VW,
    own_columns=("label", "weight", "tag"),
    names=rb"\|([^\s:|]*)",
    line=rb"\s*+(%b\s++){0,3}('\S*+\s*+\||[^\s|]*+\|)" % _NUMBER,
    shape="label [weight] ['tag]|namespace[:scale] feature[:value] ...",
)
LIBSVM = SparseFormat(
    "libsvm",
    sparse_lines.LIBSVM,
    own_columns=("label", "qid", PAIRS),
    names=None,
    line=rb"\s*+%b\s++(qid:\S++\s++)?\d++:%b(\s|$)" % (_NUMBER, _NUMBER),
    shape="label index:value ...",
)
LIBFFM = SparseFormat(
    "libffm",
    sparse_lines.LIBFFM,
    own_columns=("label",),
    names=rb"(?<!\S)(\d+):",
    line=rb"\s*+(%b\s++)?\d++:\d++:%b(\s|$)" % (_NUMBER, _NUMBER),
    shape="label field:index:value ...",
)
SLOT = SparseFormat(
    "slot",
    sparse_lines.SLOT,
    own_columns=(),
    names=rb"(?<!\S)([^\s:]+):",
    line=rb"\s*+([^\s:,;]++:[^\s:,;]*+(\s++|$)){2,}+$",
    shape="slot:value ...",
)


def _read(
    head: bytes, blocks: Iterator[bytes], source: str, selection: Selection, format_: SparseFormat
) -> Iterator[Cells]:
    if not head.strip():
        raise InputError(f"{source} is empty")
    layout = _layout(head, source, selection, format_)
    columns = selection.locate(layout, source, not_features={"tag", "qid"} & {*format_.own_columns})
    forms = {
        n: form for n, place in columns.items() if (form := _form(layout.names[place], format_))
    }
    names, width = _name_table(layout.names, format_), len(layout.names)
    work = np.empty((MAX_ROW_FEATURES, 4), np.int32), np.empty(width, np.int64)

    record, pending = 1, b""
    for block in itertools.chain([head], blocks, [b"\n"]):
        lines = pending + block
        # A last CR waits for the next block, which may start with its LF.
        size = max(lines.rfind(b"\n"), lines.rfind(b"\r", 0, -1)) + 1
        text = np.empty((1 + _ROOM_FOR_COPIES) * size + 2 * PADDING, np.uint8)
        text[:size], text[size] = np.frombuffer(lines, np.uint8, size), 0
        position, spare = 0, size + PADDING
        while position < size:
            records = np.empty(min(_CELLS_PER_BLOCK // width, size), np.int64)
            spans = np.empty((len(records), width, 2), np.int32)
            status, rows, position, record, spare = sparse_lines.split_lines(
                text, position, size, format_.code, names, record, work, spans, records, spare
            )
            if rows:
                found = spans[:rows], columns, records[:rows]
                yield Cells(text, *found, source, COMMA_UNKNOWN, forms=forms)
            if status != sparse_lines.FINE:
                problem = f"not {format_.name} text ({format_.shape})"
                if status == sparse_lines.TOO_MANY_PIECES:
                    problem = f"over the limit of {MAX_ROW_FEATURES:,} features in a row"
                raise record_fault(source, record, problem, lines[position:])
        if len(pending := lines[size:]) > MAX_RECORD_BYTES:
            raise too_long(source, record, pending)


def _layout(head: bytes, source: str, selection: Selection, format_: SparseFormat) -> Layout:
    names: list[str] = []
    if format_.names:
        found = re.findall(format_.names, b"".join(first_lines(head, _NAMING_LINES)))
        names = [_column_name(name.decode(), format_) for name in dict.fromkeys(found)]
    trained = selection.layout
    if trained is None:
        selection.assume("label", "weight" if format_.name == "vw" else None)
    elif trained.format == format_.name:
        # A row need not have every column, but a file with none of them is another model's.
        wanted = [name for name in trained.names[len(format_.own_columns) :] if name != OTHERS]
        if names and wanted and not {*names} & {*wanted}:
            raise InputError(f"{source} has no column {excerpt(wanted[0])}, nor any of the model's")
        return trained
    asked = {*selection.names, *selection.ignored}
    names = [name for place, name in enumerate(names) if place < _MAX_NAMED or name in asked]
    return Layout(format_.name, (*format_.own_columns, *names, *([OTHERS] * bool(format_.names))))


def _form(name: str, format_: SparseFormat) -> str | None:
    if name in format_.own_columns:
        return "weighted" if name == PAIRS else None
    return "list" if format_.code == sparse_lines.SLOT and name != OTHERS else "weighted"


def _column_name(name: str, format_: SparseFormat) -> str:
    return f"|{name}" if name in format_.own_columns else name or _DEFAULT_NAMESPACE


def _name_table(columns: Sequence[str], format_: SparseFormat) -> Array:
    """The kernel's table from the ID of a name in the text to its column."""
    first = len(format_.own_columns)
    written = [name.removeprefix("|") if first else name for name in columns[first:-1]]
    written = ["" if name == _DEFAULT_NAMESPACE else name for name in written]
    table = np.full((4 << len(written).bit_length(), 2), -1, np.int64)
    for column, id_ in enumerate(cells_of(written, [""], "").ids(""), first):
        place = id_ % len(table)
        while table[place, 1] >= 0:
            place = (place + 1) % len(table)
        table[place] = id_, column
    return table
