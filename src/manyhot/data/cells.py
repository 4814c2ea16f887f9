"""A block of rows as text, which is what every table format is read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.kernels.characters import read_plain_ids
from manyhot.data.kernels.values import (
    COMMA_GROUPS,
    COMMA_IS_DECIMAL,
    COMMA_UNKNOWN,
    read_column,
    read_ids,
)
from manyhot.data.kernels.words import LIST_MARK, PADDING
from manyhot.errors import InputError

LIST_SEPARATOR = chr(LIST_MARK)
_MAX_QUOTED = 200
# A number fits in this, and so does any likely value of a list once its escapes are undone.
_SPARE_BYTES = 1024


class BadRow(InputError):
    """The fault of one record, which can be skipped.

    Attributes:
        rows: how many it may stand for, since a stray quote makes one record of many lines.
    """

    def __init__(self, message: str, record: int = 0, rows: int = 1) -> None:
        super().__init__(message)
        self.record = record
        self.rows = rows


@dataclass(frozen=True)
class Cells:
    """Some rows of one source, as spans of one text."""

    text: Array  # uint8, UTF-8, ending in PADDING spare bytes
    spans: Array  # int32 (rows, columns, 2): where each cell starts and ends in `text`
    columns: dict[str, int]  # the place in `spans` of each column that was asked for
    records: Array  # each row's number in its source
    source: str
    number_style: int
    share_read: float = 0.0  # of the source, once this block was read
    # The columns that hold a "list" or "weighted" values. None for CSV, which cannot say.
    forms: Mapping[str, str] | None = None
    date_order: str | None = None
    # What the columns' types say that their text does not: a time zone, and the width of floats.
    zones: Mapping[str, str] = field(default_factory=dict)
    float_bits: Mapping[str, int] = field(default_factory=dict)
    is_ascii: bool = False  # as far as its reader knows

    def __len__(self) -> int:
        return len(self.spans)

    def slice(self, start: int, stop: int | None = None) -> "Cells":
        return replace(self, spans=self.spans[start:stop], records=self.records[start:stop])

    def take(self, rows: Array) -> "Cells":
        return replace(self, spans=self.spans[rows], records=self.records[rows])

    def with_decimal_mark(self, mark: str | None) -> "Cells":
        """Typed cells, with this mark in their text. Their floats keep a point for decimals."""
        if mark is None or self.forms is None:
            return self
        return replace(self, number_style=COMMA_IS_DECIMAL if mark == "," else COMMA_GROUPS)

    def with_constants(self, constants: Mapping[str, str]) -> "Cells":
        """These cells, and more columns that each hold one text."""
        more = cells_of([*constants.values()], [*constants], self.source)
        rows, width, _ = self.spans.shape
        size = int(self.spans.max(initial=0))
        text = recycled((size + len(more.text),), np.uint8)
        np.concatenate([self.text[:size], more.text], out=text)
        spans = recycled((rows, width + len(constants), 2), np.int32)
        spans[:, :width], spans[:, width:] = self.spans, more.spans + size
        columns = self.columns | {name: width + place for name, place in more.columns.items()}
        is_ascii = self.is_ascii and all(map(str.isascii, constants.values()))
        return replace(self, text=text, spans=spans, columns=columns, is_ascii=is_ascii)

    def cell(self, row: int, column: str) -> str:
        start, end = self.spans[row, self.columns[column]]
        return str(self.text[start:end].data, "utf-8", "replace")

    def texts(self, rows: Array, column: str, errors: str = "replace") -> list[str]:
        """`cell` for many rows."""
        text, spans = self.text.data, self.spans[rows, self.columns[column]].tolist()
        return [str(text[start:end], "utf-8", errors) for start, end in spans]

    def shown(self, row: int, column: str) -> str:
        return self.cell(row, column).strip(" ").replace(LIST_SEPARATOR, "|")

    def numbers(self, column: str, *, may_be_code: bool = True) -> tuple[Array, Array, Array]:
        """Each cell's kind, amount and ID. A code, such as 007 or 1e3, is no number."""
        out = tuple(np.empty(len(self), dtype) for dtype in (np.int8, np.float64, np.int64))
        kinds, amounts, ids = out
        place, style = self.columns[column], self.number_style
        read_column(self.text, self.spans, place, style, may_be_code, number_room(), *out)
        return kinds, amounts, ids

    def ids(self, column: str) -> Array:
        """Each cell's ID, with its text taken as a word."""
        ids = np.empty(len(self), np.int64)
        read_ids(self.text, self.spans, self.columns[column], ids)
        return ids

    def plain_ids(self, column: str) -> Array:
        """`ids`, by `Rule.PLAIN_PUNCTUATION`."""
        ids = np.empty(len(self), np.int64)
        read_plain_ids(self.text, self.spans, self.columns[column], number_room(), ids)
        return ids

    def fault(self, row: int, column: str, problem: str) -> InputError:
        return InputError(
            f"{self.source}, record {self.records[row]}: column {column!r} holds "
            f"{excerpt(self.shown(row, column))}, {problem}"
        )

    def bad_row(self, row: int, column: str, problem: str) -> BadRow:
        """A `fault` that lies in the row itself, and leaves no question about the others."""
        return BadRow(str(self.fault(row, column, problem)), int(self.records[row]))


def cells_of(texts: Sequence[str], names: Sequence[str], source: str) -> Cells:
    """`texts` are the cells of the columns `names`, row after row."""
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    edges = np.cumsum([0, *map(len, encoded)])
    spans = np.stack([edges[:-1], edges[1:]], 1).astype(np.int32).reshape(-1, len(names), 2)
    text = np.frombuffer(bytearray().join([*encoded, bytes(PADDING)]), np.uint8)
    places = {name: place for place, name in enumerate(names)}
    return Cells(text, spans, places, np.arange(1, len(spans) + 1), source, COMMA_UNKNOWN, forms={})


def text_ids(texts: Sequence[str]) -> Array:
    """The ID of each text."""
    return cells_of(texts, [""], "").ids("")


def number_room() -> Array:
    return np.zeros(_SPARE_BYTES + PADDING, np.uint8)


def excerpt(text: str) -> str:
    """Users' text for a message: quoted, on one line, and short."""
    return repr(text[:_MAX_QUOTED]) + ("..." if len(text) > _MAX_QUOTED else "")
