"""Read CSV, TSV and their kin."""

import itertools
from collections.abc import Iterator

import numpy as np

from manyhot.data.cells import Cells
from manyhot.data.formats.header import Header, find_first_row, find_header
from manyhot.data.formats.text import MAX_RECORD_BYTES, Text, record_fault, too_long
from manyhot.data.kernels import records as text_records
from manyhot.data.kernels.words import PADDING
from manyhot.data.selection import Layout, Selection
from manyhot.errors import InputError


def read_delimited(file: Text, selection: Selection) -> Iterator[Cells]:
    head, blocks, source, options = file.head, file.blocks, file.source, file.options
    header = find_header(head, selection)
    named = _has_header(header, selection) if options.header is None else options.header
    header = header if named else find_first_row(head)
    if header is None:
        raise InputError(f"{source} is empty")
    width = len(header.names)
    names = tuple(header.names) if named else selection.names_by_position(width, source)
    try:
        columns = selection.locate(Layout("table", names, named), source)
    except InputError as error:
        if not named or selection.matches(names) or not any(x.strip().isdigit() for x in names):
            raise
        raise InputError(f"{error}. If it has no header, pass --no-header") from None
    style = file.number_style(header.separator)
    record, model_row = (2, "header") if named else (1, "first row")

    first, pending = head[header.end :], b""
    for block in itertools.chain([first], blocks, [None]):
        if block is None:
            if not pending:
                return
            block = b"\n"
        size = len(pending) + len(block)
        # The second half takes the copies of quoted cells.
        text = np.empty(2 * (size + PADDING), np.uint8)
        text[: len(pending)] = np.frombuffer(pending, np.uint8)
        text[len(pending) : size] = np.frombuffer(block, np.uint8)
        # A last CR waits for the next block, which may start with its LF.
        held = b"\r" if size and text[size - 1] == ord("\r") else b""
        size -= len(held)
        text[size] = ord("\n")

        records = np.empty(size // width + 1, np.int64)
        spans = np.empty((len(records), width, 2), np.int32)
        status, rows, used, record, found = text_records.split_records(
            text,
            size,
            size + PADDING,
            ord(header.separator),
            header.quoting,
            selection.labelled,
            record,
            spans,
            records,
        )
        if rows:
            yield Cells(text, spans[:rows], columns, records[:rows], source, style)
        pending = text[used:size].tobytes() + held
        if status == text_records.WRONG_WIDTH:
            raise record_fault(
                source, record, f"{found} cells where the {model_row} has {width}", pending
            )
        if status == text_records.TEXT_AFTER_QUOTE:
            raise record_fault(
                source, record, "an unclosed quote, or text after a closing one", pending
            )
        if len(pending) > MAX_RECORD_BYTES:
            raise too_long(source, record, pending)
    if pending:
        raise record_fault(source, record, "an unclosed quote", pending)


def _has_header(header: Header | None, selection: Selection) -> bool:
    """A label given as a number is a position, unless the header counts 0, 1, 2 as pandas does."""
    if selection.layout is not None:
        return selection.layout.header
    if header is None or not (selection.label or "").isdecimal():
        return True
    names = [name.strip() for name in header.names if name.strip()]
    return len(names) > 2 and names == [str(place) for place in range(len(names))]
