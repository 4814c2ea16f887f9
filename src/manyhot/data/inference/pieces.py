"""Cut blocks of cells, and put the pieces together."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.kernels.words import PADDING


def up_to(blocks: Iterable[Cells], rows: int) -> Iterator[Cells]:
    for cells in blocks:
        if rows <= 0:
            return
        yield cells.slice(0, rows)
        rows -= len(cells)


def after(blocks: Iterable[Cells], rows: int) -> Iterator[Cells]:
    for cells in blocks:
        if rows < len(cells):
            yield cells.slice(max(rows, 0))
        rows -= len(cells)


def real_cells(cells: Cells, name: str, fillers: Array) -> Cells:
    """One column, without the cells that have the IDs of `fillers`."""
    rows = np.flatnonzero((cells.ids(name) != fillers[:, None]).all(0))
    spans = cells.spans[rows, cells.columns[name]].reshape(-1, 1, 2)
    return replace(cells, spans=spans, columns={name: 0}, records=cells.records[rows])


def compact(cells: Cells, names: Sequence[str]) -> Cells:
    """A copy of some columns, which does not keep the whole block in memory."""
    starts, ends = cells.spans[:, [cells.columns[name] for name in names]].reshape(-1, 2).T
    lengths = ends - starts
    new_ends = lengths.cumsum(dtype=np.int32)
    moves = (ends - new_ends).repeat(lengths)
    text = np.zeros(len(moves) + PADDING, np.uint8)
    text[: len(moves)] = cells.text[moves + np.arange(len(moves), dtype=np.int32)]
    spans = np.stack([new_ends - lengths, new_ends], 1).reshape(len(cells), len(names), 2)
    columns = {name: place for place, name in enumerate(names)}
    return replace(cells, text=text, spans=spans, columns=columns)


def joined(pieces: Sequence[Cells], name: str) -> Cells:
    """Pieces of one column as one block."""
    filled = [piece for piece in pieces if len(piece)] or pieces[:1]
    return filled[0] if len(filled) == 1 else _merged([compact(x, [name]) for x in filled])


def merged_by_file(blocks: Iterable[Cells]) -> list[Cells]:
    """A wide log has many short blocks, and each would cost time for every column."""
    return [_merged(list(alike)) for _, alike in itertools.groupby(blocks, _manner)]


def _manner(cells: Cells) -> tuple[object, ...]:
    """All that blocks must share to be read as one."""
    types = cells.forms, cells.zones, cells.float_bits
    return cells.source, cells.columns, cells.spans.shape[1], cells.number_style, *types


def _merged(blocks: Sequence[Cells]) -> Cells:
    if len(blocks) == 1:
        return blocks[0]
    texts = [cells.text[: cells.spans.max(initial=0) + PADDING] for cells in blocks]
    starts = np.cumsum([0, *map(len, texts[:-1])]).tolist()
    spans = [cells.spans + start for cells, start in zip(blocks, starts, strict=True)]
    records = np.concatenate([cells.records for cells in blocks])
    text = np.concatenate(texts)
    return replace(blocks[0], text=text, spans=np.concatenate(spans), records=records)
