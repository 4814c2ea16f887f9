"""Read Vowpal Wabbit, libsvm, libffm and Paddle slot text.

Namespaces, fields and slots that the first rows show get a column each. Later ones share one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.cells import BadRow, Cells, excerpt, text_ids
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.header import first_lines
from manyhot.data.formats.text import Records, Text
from manyhot.data.kernels import sparse_lines
from manyhot.data.kernels.features import MAX_ROW_FEATURES
from manyhot.data.kernels.lines import name_table
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import Layout, Selection
from manyhot.errors import InputError

OTHERS = "all others"
PAIRS = "features"
# No namespace can have this name. A model whose layout lacks it reads a base as a feature.
BASE = "base value"
_DEFAULT_NAMESPACE = "default namespace"
_NAMING_LINES = 1_000
_MAX_NAMED = 256
_CELLS_PER_BLOCK = 1 << 19
# The text, and its tokens' copies with their marks and names.
_ROOM = 7
_NUMBER = rb"[-+]?[\d.]++(?:[eE][-+]?\d+)?"
# Several are refused, but as that.
_LABELS = rb"%b(?:,%b)*+" % (_NUMBER, _NUMBER)
_WEIGHED_LABEL = re.compile(rb"^[ \t]*+%b:" % _NUMBER, re.MULTILINE)
_WITH_BASE = re.compile(rb"(?m)^ *+(%b ++){3}[^\n|]*+\|" % _NUMBER)
# A probability is at most 1, which tells this from a clock before a table's bar.
_BANDIT_LABEL = re.compile(
    rb"(\d+ ++)*+\d+:%b:(0?\.\d+|1(\.0*)?|[\d.]+[eE]-\d+)( [^|\t,]*+)?\|" % _NUMBER
)


def has_bandit_labels(head: bytes) -> bool:
    """Where each action has a line of its own, only the chosen one has a label."""
    return any(map(_BANDIT_LABEL.match, first_lines(head)))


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

    def looks_like(self, lines: list[bytes], label: str | None) -> bool:
        if label and label.isdecimal() and self.code in (sparse_lines.VW, sparse_lines.LIBSVM):
            return False  # That is a table's position, or a slot.
        if self.code == sparse_lines.VW:
            # A table with bars between its cells matches too, but has no label before a space.
            starts = [re.match(self.line, line) for line in lines]
            return bool(starts and starts[0] and any(start and start[1] for start in starts))
        # A row may hold a label and no features.
        first = next((line for line in lines if not re.fullmatch(_NUMBER, line.strip())), b"")
        return re.match(self.line, first) is not None

    def read(self, file: Text, reading: Reading) -> Iterator[Chunk]:
        splitter = _SparseSplitter(file, reading.selection, self)
        for records in file.records(room=_ROOM):
            yield Chunk(partial(splitter.split, records), file.is_dealt)


VW = SparseFormat(
    "vw",
    sparse_lines.VW,
    own_columns=("label", "weight", "tag"),
    names=rb"\|([^\s:|]*)",
    line=rb"(?:[^\t|]*+\t)??\s*+(%b\s++){0,3}('\S*+\s*+\||[^\s|]*+\|)" % _LABELS,
    shape="label [weight] ['tag]|namespace[:scale] feature[:value] ...",
)
LIBSVM = SparseFormat(
    "libsvm",
    sparse_lines.LIBSVM,
    own_columns=("label", "qid", PAIRS),
    names=None,
    line=rb"\s*+%b(:%b)?\s++(qid:\S++\s++)?\d++:%b(\s|$)" % (_LABELS, _NUMBER, _NUMBER),
    shape="label[:weight] index:value ...",
)
_WEIGHED_LIBSVM = replace(
    LIBSVM, code=sparse_lines.WEIGHED_LIBSVM, own_columns=(*LIBSVM.own_columns, "weight")
)
LIBFFM = SparseFormat(
    "libffm",
    sparse_lines.LIBFFM,
    own_columns=("label",),
    names=rb"(?<!\S)(\d+):",
    line=rb"\s*+(%b\s++)?\d++:\d++:%b(\s|$)" % (_LABELS, _NUMBER),
    shape="label field:index:value ...",
)
SLOT = SparseFormat(
    "slot",
    sparse_lines.SLOT,
    own_columns=(),
    names=rb"(?<!\S)([^\s:]+):",
    # RecBole's header, `user:token<TAB>label:float`, is a table's.
    line=rb"(?!(\s*+[^\s:]++:(token|float)(_seq)?\b)++\s*$)\s*+([^\s:,;]++:[^\s:,;]*+(\s++|$)){2,}+$",
    shape="slot:value ...",
)


class _SparseSplitter:
    """Splits one file's lines into cells."""

    def __init__(self, file: Text, selection: Selection, format_: SparseFormat) -> None:
        if not file.head.strip():
            raise InputError(f"{file.source} is empty")
        if format_ is LIBSVM and _has_weights(file, selection):
            format_ = _WEIGHED_LIBSVM
        layout = _layout(file.head, file.source, selection, format_)
        not_features = {"tag", "qid"} & {*format_.own_columns}
        if format_ is VW and selection.layout is None and not _WITH_BASE.search(file.head):
            not_features.add(BASE)
        self._columns = selection.locate(layout, file.source, not_features)
        selection.unread.pop(BASE, None)
        is_base_lost = BASE in layout.names and BASE not in (*selection.names, selection.offset)
        self._lost_base = layout.names.index(BASE) if is_base_lost else None
        forms = {name: _form(layout.names[at], format_) for name, at in self._columns.items()}
        self._forms = {name: form for name, form in forms.items() if form}
        self._names = _name_table(layout.names, format_)
        self._width = len(layout.names)
        self._format = format_
        self._label = selection.labels[0] if selection.labelled else None

    def split(self, lines: Records) -> Iterator[Cells | BadRow]:
        lines.check_encoding()
        text, size, code = lines.text, lines.size, self._format.code
        pieces = recycled((min(size + 1, MAX_ROW_FEATURES), 4), np.int32)
        work = pieces, np.empty(self._width, np.int64)
        position, record, spare = 0, lines.first, size + PADDING
        while position < size:
            records = np.empty(min(_CELLS_PER_BLOCK // self._width, lines.count), np.int64)
            spans = recycled((len(records), self._width, 2), np.int32)
            status, rows, start, position, record, spare = sparse_lines.split_lines(
                text, position, size, code, self._names, record, work, spans, records, spare
            )
            if rows:
                found = spans[:rows], self._columns, records[:rows]
                cells = Cells(text, *found, lines.source, COMMA_UNKNOWN, forms=self._forms)
                self._refuse_several_labels(cells)
                self._refuse_lost_base(cells)
                yield cells
            if status != sparse_lines.FINE:
                yield lines.bad_row(record, self._problem(status), start)
                record += 1

    def _refuse_several_labels(self, cells: Cells) -> None:
        """They would be read as one number with a decimal comma."""
        if self._label in cells.columns:
            place = cells.columns[self._label]
            if (row := sparse_lines.first_holding(cells.text, cells.spans, place, ord(","))) >= 0:
                raise cells.fault(row, self._label, "which is several labels; a line takes one")

    def _refuse_lost_base(self, cells: Cells) -> None:
        if self._lost_base is None:
            return
        starts, ends = cells.spans[:, self._lost_base].T
        if len(rows := np.flatnonzero(starts < ends)):
            raise InputError(
                f"{cells.source}, record {cells.records[rows[0]]} has a base value, which the "
                f"model's first rows lacked; train with --offset {BASE!r}"
            )

    def _problem(self, status: int) -> str:
        if status == sparse_lines.TOO_MANY_PIECES:
            return f"over the limit of {MAX_ROW_FEATURES:,} features in a row"
        return f"not {self._format.name} text ({self._format.shape})"


def _has_weights(file: Text, selection: Selection) -> bool:
    """Whether libsvm's lines may start with `label:weight`, which looks just like a feature."""
    if selection.layout is None:
        return selection.weight is not None or _WEIGHED_LABEL.search(file.head) is not None
    if "weight" not in selection.layout.names:
        if selection.labelled and _WEIGHED_LABEL.match(file.head):
            raise InputError(
                f"{file.source} starts with a pair, but a label is needed, and the model was "
                "trained without label:weight"
            )
        return False
    if not selection.labelled and _are_all_features(first_lines(file.head, _NAMING_LINES)):
        raise InputError(
            f"{file.source} seems to have no labels, but the model was trained on label:weight; "
            "start each line with a plain label, such as 0"
        )
    return True


def _are_all_features(lines: list[bytes]) -> bool:
    """Whether indices rise from each line's first token on, which is not just 0 or 1."""
    rows = [line.partition(b"#")[0].split() for line in lines]
    if not all(re.match(rb"\d{1,20}:", row[0]) for row in rows if row):
        return False
    indices = [[*map(int, re.findall(rb"(?<!\S)(\d{1,20}):", b" ".join(row)))] for row in rows]
    return all(x == sorted({*x}) for x in indices) and any(x[0] > 1 for x in indices if x)


def _layout(head: bytes, source: str, selection: Selection, format_: SparseFormat) -> Layout:
    names: list[str] = []
    if format_.names:
        found = re.findall(format_.names, b"".join(first_lines(head, _NAMING_LINES)))
        names = [_column_name(name.decode(), format_) for name in dict.fromkeys(found)]
    trained = selection.layout
    if trained is None:
        selection.assume("label", "weight" if "weight" in format_.own_columns else None)
    elif trained.format == format_.name:
        # A row need not have every column, but a file with none of them is another model's.
        wanted = [name for name in trained.names[len(format_.own_columns) :] if name != OTHERS]
        wanted = [name for name in wanted if name != BASE]
        if names and wanted and not {*names} & {*wanted}:
            raise InputError(f"{source} has no column {excerpt(wanted[0])}, nor any of the model's")
        return trained
    asked = {*selection.names, *selection.ignored}
    names = [name for place, name in enumerate(names) if place < _MAX_NAMED or name in asked]
    names += [BASE] if format_ is VW else []
    return Layout(format_.name, (*format_.own_columns, *names, *([OTHERS] * bool(format_.names))))


def _form(name: str, format_: SparseFormat) -> str | None:
    if name in (*format_.own_columns, BASE):
        return "weighted" if name == PAIRS else None
    return "list" if format_.code == sparse_lines.SLOT and name != OTHERS else "weighted"


def _column_name(name: str, format_: SparseFormat) -> str:
    return f"|{name}" if name in format_.own_columns else name or _DEFAULT_NAMESPACE


def _name_table(columns: Sequence[str], format_: SparseFormat) -> Array:
    """The kernel's table from the ID of a name in the text to its column."""
    first = len(format_.own_columns)
    written = [name.removeprefix("|") if first else name for name in columns[first:-1]]
    written = [{_DEFAULT_NAMESPACE: "", BASE: "|"}.get(name, name) for name in written]
    ids = text_ids(written).tolist()
    return name_table(ids, range(first, first + len(ids)))
