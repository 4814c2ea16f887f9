"""Give text one spelling where Unicode has two that look the same."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from manyhot.data.cells import Cells, cells_of
from manyhot.data.features.schema import Column
from manyhot.data.kernels.characters import find_loose_marks, has_loose_mark

# Japanese and Chinese keyboards type the signs and digits from + to 9 in full width.
_IN_NUMBERS = {code + 0xFEE0: code for code in range(ord("+"), ord("9") + 1)}
# Spreadsheets in Sweden, Norway and Finland write this sign.
_IN_NUMBERS[ord("\N{MINUS SIGN}")] = ord("-")


def composed(cells: Cells, columns: Sequence[Column]) -> Cells:
    """The cells, with accents joined to their letters in these columns, and with plain digits."""
    if cells.is_ascii or not columns:
        return cells
    size = int(cells.spans.max(initial=0))
    if not has_loose_mark(cells.text, 0, size):
        return cells
    spans = cells.spans.copy()
    is_loose = np.empty(len(cells), bool)
    pieces = [cells.text[:size]]
    for column in columns:
        place = cells.columns[column.name]
        find_loose_marks(cells.text, cells.spans, place, is_loose)
        rows = np.flatnonzero(is_loose)
        texts = cells.texts(rows, column.name, "surrogateescape")  # An ID may be any bytes.
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        if column.role in ("integer", "amount"):
            texts = [text.translate(_IN_NUMBERS) for text in texts]
        new = cells_of(texts, [""], "")
        spans[rows, place] = new.spans[:, 0] + size
        pieces.append(new.text)
        size += len(new.text)
    return replace(cells, text=np.concatenate(pieces), spans=spans)
