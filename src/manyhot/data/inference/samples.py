"""Find each column's first real values, with a bounded look ahead.

The bounds count rows and cells, so a file, a pipe and a frame give the same samples.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells, cells_of
from manyhot.data.features.times import is_named_for_time
from manyhot.data.kernels.values import MISSING_IDS
from manyhot.data.kernels.words import PADDING
from manyhot.data.log import Log
from manyhot.data.selection import Selection

SAMPLE_ROWS = 1_000
_ENOUGH_VALUES = 100
_MAX_ROWS, _MAX_CELLS, _MAX_BYTES = 1_000_000, 1 << 25, 256 << 20
# A value that fills the first rows may be a placeholder, but is likelier a constant.
_MAX_ROWS_OF_ONE_VALUE = 100_000
# Histories are short at the start of a log, and show only later that they are lists.
_MAX_LATER_ROWS, _MAX_LATER_CELLS = 100_000, 1 << 20
# A very wide log would be searched hardly past its first rows.
_LEAST_LATER_ROWS = 5 * SAMPLE_ROWS
_STRAY_TIMES = 0.02  # their share at each end
_PLACEHOLDERS = ["?", "-", "--", ".", "none", "nil", "unknown", "Unknown", "UNKNOWN", "missing"]
_PLACEHOLDERS_OF_TIMES = ["0", "-1", "0000-00-00", "0000-00-00 00:00:00"]


class Sampler:
    """The first rows of a log, and as many more as some columns need.

    Attributes:
        blocks: the first ones. Only the last of them passes SAMPLE_ROWS.
    """

    def __init__(self, log: Log, selection: Selection) -> None:
        self._log = log
        self._selection = selection
        self.blocks: list[Cells] = []
        rows = size = 0
        for cells in log.repeatable().blocks(selection):
            self.blocks.append(cells)
            rows += len(cells)
            size += cells.text.nbytes
            if rows >= SAMPLE_ROWS or size >= _MAX_BYTES:
                break
        if not self.blocks:
            raise log.no_rows()
        self._has_more = rows >= SAMPLE_ROWS
        # A wide log has many short blocks, and each would cost time for every column.
        by_file = itertools.groupby(_up_to(iter(self.blocks), SAMPLE_ROWS), _manner)
        self._first_rows = [_merged(list(blocks)) for _, blocks in by_file]

    def values(self, names: Sequence[str]) -> dict[str, Cells]:
        """Each column's real cells among the first rows, or its first ones if those are few."""
        usual = np.concatenate([MISSING_IDS.view(np.int64), _ids(_PLACEHOLDERS)])
        of_times = np.concatenate([usual, _ids(_PLACEHOLDERS_OF_TIMES)])
        samples: dict[str, Cells] = {}
        searches = []
        for name in names:
            fillers = of_times if is_named_for_time(name) else usual
            real = [_real_cells(cells, name, fillers) for cells in self._first_rows]
            sample = samples[name] = _joined(real, name)
            if len(sample) < _ENOUGH_VALUES:
                searches.append(_Search(name, fillers, _MAX_ROWS))
            elif len(ids := np.unique(sample.ids(name))) == 1:
                searches.append(_Search(name, np.append(fillers, ids), _MAX_ROWS_OF_ONE_VALUE))
        if self._has_more:
            self._search(searches)
        return samples | {x.name: _joined(x.found, x.name) for x in searches if x.found}

    def later_values(self, name: str) -> Cells | None:
        """A column's cells from well past the first rows, last first. Typed numbers have none."""
        fillers = MISSING_IDS.view(np.int64)
        real = [_real_cells(x, name, fillers) for x in self._later_rows if name in x.columns]
        return _joined(real, name) if any(map(len, real)) else None

    @functools.cached_property
    def _later_rows(self) -> list[Cells]:
        assert self._selection.layout is not None
        reach = min(_MAX_LATER_ROWS, _MAX_LATER_CELLS // len(self._selection.layout.names))
        first = self.blocks[0]
        typed = {*first.float_bits, *(first.forms or ())}
        names = [name for name in self._selection.names if name not in typed]
        if not self._has_more or reach < _LEAST_LATER_ROWS or not names:
            return []
        last: deque[Cells] = deque()
        for cells in _up_to(self._blocks_ahead(names), reach):
            last.appendleft(replace(cells, spans=cells.spans[::-1], records=cells.records[::-1]))
            while sum(map(len, last)) - len(last[-1]) >= SAMPLE_ROWS:
                last.pop()
        return [
            replace(cells, spans=np.ascontiguousarray(cells.spans))
            for cells in _up_to(iter(last), SAMPLE_ROWS)
        ]

    def spread_amounts(self, name: str) -> Array:
        """Distinct amounts from all the rows within the bounds, for a column that is sorted."""
        amounts = np.concatenate([cells.numbers(name)[1] for cells in self._ahead([name])])
        return np.unique(amounts[:: max(len(amounts) // SAMPLE_ROWS, 1)])

    def ends_within(self, name: str, seconds_of: Callable[[Cells], Array], span: float) -> bool:
        """Whether the log's times lie within this span.

        Past the bounds, a file is taken to go on as it began, and a stream to add nothing.
        """
        if _span_of(np.concatenate([seconds_of(cells) for cells in self._first_rows])) > span:
            return False
        pieces, share = [], None
        for cells in self._blocks_ahead([name]) if self._has_more else self.blocks:
            pieces.append(seconds_of(cells))
            share = self._log.share_read(cells)
        seconds = np.concatenate(pieces)
        seen = _span_of(seconds)
        # Rows in no order show their whole span by half way, so only its growth is carried on.
        growth = seen - _span_of(seconds[: len(seconds) // 2])
        halves_left = 2 * (1 - share) / share if share and self._has_more else 0
        return seen + growth * halves_left <= span

    @property
    def _most_rows(self) -> int:
        assert self._selection.layout is not None
        return max(min(_MAX_ROWS, _MAX_CELLS // len(self._selection.layout.names)), SAMPLE_ROWS)

    def _search(self, searches: list["_Search"]) -> None:
        if not searches:
            return
        for cells in self._ahead([search.name for search in searches]):
            searches = [search for search in searches if search.goes_on_after(cells)]
            if not searches:
                break

    def _ahead(self, names: Sequence[str]) -> Iterator[Cells]:
        return _up_to(self._blocks_ahead(names), self._most_rows)

    def _blocks_ahead(self, names: Sequence[str]) -> Iterator[Cells]:
        """Whole blocks, up to the one that passes a bound."""
        rows = size = 0
        for cells in self._log.repeatable().blocks(self._selection.narrowed(names)):
            yield cells
            rows += len(cells)
            size += int(cells.spans[-1, :, 1].max() - cells.spans[0, :, 0].min())
            if rows >= self._most_rows or size >= _MAX_BYTES:
                return


@dataclass
class _Search:
    """The search for one column's first values other than `fillers`."""

    name: str
    fillers: Array
    rows_left: int
    values_left: int = _ENOUGH_VALUES
    found: list[Cells] = field(default_factory=list)

    def goes_on_after(self, cells: Cells) -> bool:
        real = _real_cells(cells.slice(0, self.rows_left), self.name, self.fillers)
        if len(real):
            # A copy, which does not keep the whole block in memory.
            self.found.append(_copied([real.slice(0, self.values_left)], self.name))
        self.rows_left -= len(cells)
        self.values_left -= len(real)
        return self.rows_left > 0 and self.values_left > 0


def _span_of(seconds: Array) -> float:
    """The time from the first to the last, without strays such as 1970-01-01."""
    known = seconds[~np.isnan(seconds)]
    if not len(known):
        return 0.0
    first, last = np.quantile(known, [_STRAY_TIMES, 1 - _STRAY_TIMES], method="nearest")
    return float(last - first)


def _up_to(blocks: Iterator[Cells], rows: int) -> Iterator[Cells]:
    for cells in blocks:
        yield cells.slice(0, rows)
        rows -= len(cells)
        if rows <= 0:
            return


def _real_cells(cells: Cells, name: str, fillers: Array) -> Cells:
    rows = np.flatnonzero((cells.ids(name) != fillers[:, None]).all(0))
    spans = cells.spans[rows, cells.columns[name]].reshape(-1, 1, 2)
    return replace(cells, spans=spans, columns={name: 0}, records=cells.records[rows])


def _joined(pieces: Sequence[Cells], name: str) -> Cells:
    filled = [piece for piece in pieces if len(piece)] or pieces[:1]
    return filled[0] if len(filled) == 1 else _copied(filled, name)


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


def _copied(pieces: Sequence[Cells], name: str) -> Cells:
    texts, lengths = zip(*(_column_text(piece, name) for piece in pieces), strict=True)
    text = np.concatenate([*texts, np.zeros(PADDING, np.uint8)])
    edges = np.append(0, np.concatenate(lengths).cumsum()).astype(np.int32)
    spans = np.stack([edges[:-1], edges[1:]], 1).reshape(-1, 1, 2)
    records = np.concatenate([piece.records for piece in pieces])
    return replace(pieces[0], text=text, spans=spans, records=records)


def _column_text(cells: Cells, name: str) -> tuple[Array, Array]:
    """The bytes of a column's cells, one after another, and their lengths."""
    starts, ends = cells.spans[:, cells.columns[name]].T
    lengths = ends - starts
    moves = (ends - lengths.cumsum(dtype=np.int32)).repeat(lengths)
    return cells.text[moves + np.arange(len(moves), dtype=np.int32)], lengths


def _ids(words: Sequence[str]) -> Array:
    return cells_of(words, [""], "").ids("")
