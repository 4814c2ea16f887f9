"""Read JSON Lines: an object on each line, whose keys are the columns."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import wait_for_earlier
from manyhot.data.buffers import recycled
from manyhot.data.cells import BadRow, Cells, excerpt
from manyhot.data.features.rules import Rule
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.header import first_lines
from manyhot.data.formats.json_keys import JsonKeys
from manyhot.data.formats.text import Records, Text
from manyhot.data.kernels import json_lines as kernels
from manyhot.data.kernels.items import replace_half_characters
from manyhot.data.kernels.values import COMMA_UNKNOWN
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import Layout, Selection, folded
from manyhot.errors import InputError

# Writers such as Spark leave out a key whose value is null, so a rare one may show late.
SURVEYED_BYTES = 32 << 20
# Each line with new keys costs as much as all keys so far, and some more. This bounds the sum.
_MOST_EFFORT, _EFFORT_OF_LINE = 2_000_000, 500
_JUDGED_LINES, _JUDGED_BYTES = 200, 1 << 20
_CELLS_PER_BLOCK = 1 << 19
# The text, its copies with marks spelled out as %20, and one value without its escapes.
_ROOM = 5
_JSON = re.compile(rb'\s*+(\[\s*+)?\{\s*+("(?:[^"\\]|\\.)*+"\s*+:|\}[\r\n])')
_DOCUMENT = re.compile(rb"\s*+(\[\s*+\{|\{ *+[\r\n])")
_FORMS = {kernels.LIST: "list", kernels.MAP: "weighted", kernels.LIST | kernels.MAP: "weighted"}


def looks_like_json(lines: list[bytes], label: str | None) -> bool:
    # A remark is a bad line, but should be named as that.
    lines = [line for line in lines if not line.startswith((b"//", b"```"))]
    return _JSON.match(b"".join(lines[:3])) is not None


def read_json_lines(file: Text, reading: Reading) -> Iterator[Chunk]:
    if not file.head.strip():
        raise InputError(f"{file.source} is empty")
    if _DOCUMENT.match(file.head):
        raise InputError(
            f"{file.source} is one JSON document; write an object on each line, as pandas does "
            "with orient='records' and lines=True"
        )
    splitter = _JsonSplitter(file.source, reading.selection)
    file = splitter.find_columns(file)
    for records in file.records(room=_ROOM):
        yield Chunk(partial(splitter.split, records), file.is_dealt)


class _JsonSplitter:
    """Splits one file's lines into cells, and learns their keys."""

    def __init__(self, source: str, selection: Selection) -> None:
        self._source = source
        self._selection = selection
        self._keys = JsonKeys(selection)
        self._effort = 0
        self._is_surveying = True
        # Each column's place in the spans, by its name in the file and by the name asked for.
        self._places: dict[str, int] = {}
        self._columns: dict[str, int] = {}
        self._table = self._keys.table(self._places)

    def find_columns(self, file: Text) -> Text:
        """Look at as much as that takes. Returns the file, with all of that as its head."""
        selection, head = self._selection, file.head
        self._survey(head)
        if selection.layout is None or self._absent(but_for_optional=True):
            file = file.with_head(SURVEYED_BYTES)
            self._survey(file.head)
        if not self._keys.names:
            for piece in self._pieces(head):
                if isinstance(piece, BadRow):
                    raise piece
            raise InputError(f"{self._source} has no keys in its first lines")
        if selection.layout is None and self._effort >= _MOST_EFFORT:
            raise InputError(
                f"{self._source} has ever new keys, {len(self._keys.names):,} so far; "
                "put such names in one object, which is then read as a map"
            )
        optional = self._optional(head) if selection.layout is None else ()
        required = {*self._absent(but_for_optional=True)}
        for name in self._absent():
            if name not in required:
                self._keys.expect(name)
        names = self._keys.names
        found = selection.locate(Layout("table", tuple(names), optional=optional), self._source)
        self._read_only([names[place] for place in dict.fromkeys(found.values())])
        self._columns = {name: self._places[names[place]] for name, place in found.items()}
        self._is_surveying = False
        return file

    def split(self, lines: Records) -> Iterator[Cells | BadRow]:
        lines.check_encoding()
        return self._split(lines)

    def _survey(self, head: bytes) -> None:
        for _ in self._pieces(head):
            pass

    def _pieces(self, head: bytes) -> Iterator[Cells | BadRow]:
        for lines in Text(head, io.BytesIO(), self._source).records(room=_ROOM):
            yield from self._split(lines)

    def _absent(self, *, but_for_optional: bool = False) -> list[str]:
        """The wanted columns that no line has shown."""
        selection, shown = self._selection, {*map(folded, self._keys.names)}
        absent = [x for x in selection.names if folded(x) not in shown]
        absent = [name for name in absent if not selection.is_in_folders(name)]
        if not but_for_optional or selection.layout is None:
            return absent
        absent = [name for name in absent if name not in selection.layout.optional]
        return [name for name in absent if not self._keys.is_within_empty(name)]

    def _optional(self, head: bytes) -> tuple[str, ...]:
        """The keys that some of the first lines lack."""
        self._read_only(names := self._keys.names)
        is_lacking = np.zeros(len(names), bool)
        for piece in self._pieces(head):
            if isinstance(piece, Cells):
                is_lacking |= (piece.spans[:, :, 1] == 0).any(0)
        return tuple(name for name, lacks in zip(names, is_lacking, strict=True) if lacks)

    def _read_only(self, names: list[str]) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._table = self._keys.table(self._places)

    def _split(self, lines: Records) -> Iterator[Cells | BadRow]:
        text, size, width = lines.text, lines.size, max(len(self._places), 1)
        if Rule.HALF_CHARACTERS in self._selection.rules:
            replace_half_characters(text, 0, size)
        parents = np.empty(kernels.MAX_DEPTH + 1, np.uint64)
        position, record = 0, lines.first
        spare, scratch = size + PADDING, len(text) - size - PADDING
        while position < size:
            numbers = np.empty(min(_CELLS_PER_BLOCK // width, lines.count), np.int64)
            spans, forms = recycled((len(numbers), width, 2), np.int32), np.zeros(width, np.int64)
            filled, status = 0, kernels.NEW_KEYS
            # New keys leave the block whole, so that it is the same whichever thread meets them.
            while status == kernels.NEW_KEYS:
                stops = self._effort < _MOST_EFFORT
                given = text, position, size, self._table, record, stops, (parents, forms)
                status, rows, start, position, record, spare = kernels.split_objects(
                    *given, spans[filled:], numbers[filled:], spare, scratch
                )
                filled += rows
                if status == kernels.NEW_KEYS:
                    self._learn(text[start : min(max(position, start + _JUDGED_BYTES), size)])
            if filled:
                cells = Cells(text, spans, self._columns, numbers, lines.source, COMMA_UNKNOWN)
                yield replace(cells.slice(0, filled), forms=self._named_forms(forms))
            if status != kernels.FINE:
                yield lines.bad_row(record - 1, self._problem(status, int(parents[-1])), start)

    def _learn(self, text: Array) -> None:
        if not self._is_surveying:
            wait_for_earlier()
        self._keys.learn(first_lines(text.tobytes(), _JUDGED_LINES))
        self._table = self._keys.table(self._places)
        self._effort += len(self._keys.names) + _EFFORT_OF_LINE
        if not self._is_surveying:
            self._selection.unread |= {x: None for x in self._keys.names if x not in self._places}

    def _named_forms(self, forms: Array) -> dict[str, str]:
        return {name: _FORMS[forms[at]] for name, at in self._columns.items() if forms[at]}

    def _problem(self, status: int, place: int) -> str:
        if status == kernels.TOO_NESTED:
            return (
                f"{excerpt([*self._places][place])} holds records within a list or a map, which "
                "cannot be read; leave it out with --ignore"
            )
        if status == kernels.NO_RECORD:
            return "a value stands where other lines have an object"
        return "not a whole JSON object"
