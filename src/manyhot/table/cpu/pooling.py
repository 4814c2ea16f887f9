"""One lookup's arithmetic: rows into bags, and the bags' gradient back to rows and weights."""

from collections.abc import Callable, Iterator

import numpy as np

from manyhot.arrays import Array
from manyhot.bags import CHOOSING_MODES
from manyhot.kernels.compiler import parallel
from manyhot.kernels.cpu import embedding, modes
from manyhot.kernels.cpu.embedding import CHOOSE, EACH, SUM, WEIGHTED
from manyhot.table.cpu.bags import DistinctIds, Positions, even_bags
from manyhot.table.cpu.storage import aligned

# A wider vector no longer fits in the registers.
MAX_LANES = 128
# Reaching an ID's row takes about as long as reading this many numbers.
_WORK_PER_ID = 16


class CpuPooling:
    """Pools a matrix. `rows` has the row number of each distinct ID, or a negative number.

    Without `rows`, the positions hold those numbers themselves, and there is no gradient for rows.
    A `mode` of None gives one row per ID. `weights` are in the order of the input, of type `dtype`.
    """

    def __init__(
        self,
        positions: Positions,
        rows: Array | None,
        mode: str | None,
        weights: Array | None,
        width: int,
        dtype: np.dtype,
        threads: int,
    ) -> None:
        self._positions = positions
        self._rows = rows
        self._mode = mode
        self._width = width
        self._dtype = dtype
        self._mode_number = modes.NUMBERS[mode or "sum"]
        self._real: type = dtype.type
        self._threads = parallel.threads_for(positions.size * (width + _WORK_PER_ID), threads)
        self._count = positions.bags.samples * positions.bags.fields
        self._kind = EACH if mode is None else CHOOSE if mode in CHOOSING_MODES else SUM
        self._weights = self._scales = np.empty(0, dtype)
        if weights is not None:
            self._kind = WEIGHTED
            self._weights = weights
        self._winners = np.empty(self._count * width if self._kind == CHOOSE else 0, np.int32)
        if mode in ("mean", "sqrtn"):
            self._scales = np.empty(self._count, dtype)
            self._over_bags(embedding.scale_bags, self._weights, self._mode_number, self._scales)

    @property
    def rows(self) -> Array:
        assert self._rows is not None, "only a lookup of distinct IDs has a backward"
        return self._rows

    def pool(self, matrix: Array) -> Array:
        """Read the first columns of the table's `matrix`. The result is stored as that is."""
        count = self._positions.size if self._kind == EACH else self._count
        out = aligned(count, self._width, matrix.dtype)
        bags = self._positions.bags
        if bags.length == 1 and self._mode in (None, "sum") and self._kind != WEIGHTED:
            if bags.by_field:
                # The result is then in the order of the positions, as if there were one field.
                bags = even_bags(self._count, 1, 1)
            source = bags, self._positions.inverse, self._rows, matrix
            for column, lanes in self._column_blocks():
                body = embedding.copy_rows(lanes, self._real)
                parallel.run(body, bags.samples, self._threads, *source, column, out)
            return out
        terms = self._weights, self._scales, self._mode_number, self._winners
        for column, lanes in self._column_blocks():
            body = embedding.pool(self._kind, lanes, self._real)
            self._over_bags(body, matrix, column, *terms, out)
        return out

    def merge(self, grad: Array) -> tuple[Array | slice, Array]:
        """Which distinct IDs have a row, and the gradient of each of those rows."""
        assert isinstance(self._positions, DistinctIds)
        has_row = self.rows >= 0
        chosen: Array | slice = slice(None)
        starts = self._positions.starts
        if np.count_nonzero(has_row) == len(has_row):
            places = np.arange(len(has_row), dtype=np.int32)
        else:
            chosen = has_row.nonzero()[0]
            starts = chosen.searchsorted(starts)
            places = np.full(len(has_row), -1, np.int32)
            places[chosen] = np.arange(len(chosen), dtype=np.int32)
        merged = aligned(int(starts[-1]), self._width, self._dtype)
        self._merge(grad, places, starts, merged)
        return chosen, merged

    def matrix_gradient(self, grad: Array, length: int) -> Array:
        """The gradient of each row of a pooled matrix that had this `length`."""
        merged = aligned(length, self._width, self._dtype)
        merged.fill(0)
        no_starts = np.zeros_like(self._positions.spaces.bounds)
        self._merge(grad, self.rows.astype(np.int32), no_starts, merged)
        return merged

    def weight_gradient(self, matrix: Array, grad: Array) -> Array:
        dots = np.zeros(self._positions.size, self._dtype)
        for column, lanes in self._column_blocks():
            self._over_bags(embedding.add_dots(lanes, self._real), matrix, column, grad, dots)
        if self._mode != "sum":
            self._over_bags(
                embedding.through_scales, self._weights, self._mode_number, self._scales, dots
            )
        return dots

    def _merge(self, grad: Array, places: Array, starts: Array, merged: Array) -> None:
        positions = self._positions
        for column, lanes in self._column_blocks():
            parallel.run(
                embedding.merge(self._kind, lanes, self._real),
                len(starts) - 1,
                self._threads,
                positions.bags,
                positions.spaces.bounds,
                positions.inverse,
                places,
                starts,
                grad,
                column,
                self._weights,
                self._scales,
                self._winners,
                merged,
            )

    def _column_blocks(self) -> Iterator[tuple[int, int]]:
        for column in range(0, self._width, MAX_LANES):
            yield column, min(MAX_LANES, self._width - column)

    def _over_bags(self, body: Callable[..., None], *arguments: object) -> None:
        if self._count:
            common = self._positions.bags, self._positions.inverse, self._rows
            parallel.run(body, self._count, self._threads, *common, *arguments)
