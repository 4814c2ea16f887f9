"""Read tables in memory: pandas, Polars, Arrow, NumPy, SciPy, and lists or dicts of values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
from sklearn.utils import column_or_1d

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.labels import MAX_NUMBER, LabelReader
from manyhot.data.features.schema import Schema
from manyhot.data.formats.arrow import arrow_cells, rows_per_block
from manyhot.data.formats.chunks import Chunk
from manyhot.data.formats.sparse_text import PAIRS
from manyhot.data.log import Log, Result
from manyhot.data.selection import Layout, Selection, find_columns, folded
from manyhot.data.spelling import cell_text
from manyhot.errors import InputError

_SPARSE_LAYOUT = Layout("libsvm", ("label", "qid", PAIRS))
_ENTRIES_PER_BLOCK = 1 << 18


class Frame(Log):
    """A log whose labels and weights, if it has any, stand beside the table."""

    def __init__(self, table: Any, threads: int | None = None) -> None:
        super().__init__([], None, threads)
        self.name = "X"
        self.labels = np.empty(0)
        self._weights: Array | None = None
        self._matrix = None
        self.names: list[str] | None = None
        self._columns: list[Any] = []
        if scipy.sparse.issparse(table):
            self._matrix = scipy.sparse.csr_array(table)
            self.rows, self.width = self._matrix.shape
            return
        self.names, self._columns = _columns_of(table)
        lengths = {len(column) for column in self._columns}
        if len(lengths) != 1:
            raise InputError("X must have columns, all of one length")
        self.rows, self.width = lengths.pop(), len(self._columns)

    def set_targets(self, y: Any, sample_weight: Any = None) -> None:
        """`y` is the labels, or the name of their column."""
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None")
        if isinstance(y, str):
            y = np.asarray(self._columns[find_columns([y], self.names or [], self.name)[y]])
        self.labels = column_or_1d(y, warn=True)
        if len(self.labels) != self.rows:
            raise InputError(f"X has {self.rows:,} rows, but y has {len(self.labels):,}")
        if sample_weight is None:
            return
        self._weights = np.array(sample_weight, np.float64)
        in_range = (self._weights >= 0) & (self._weights <= MAX_NUMBER)
        if self._weights.shape != (self.rows,) or not in_range.all():
            raise InputError(
                f"sample_weight must be one number from 0 to {MAX_NUMBER} for each row"
            )

    def free_name(self, wanted: object) -> str:
        """A name for labels that no column of the table has."""
        if self._matrix is not None:
            return "label"
        if self.names is None:
            return str(self.width + 1)
        name = wanted.strip() if isinstance(wanted, str) and wanted.strip() else "label"
        while folded(name) in map(folded, self.names):
            name += "_"
        return name

    def map(
        self,
        schema: Schema,
        labels: LabelReader | None,
        keep: Sequence[str],
        work: Callable[[Cells, Batch], Result],
    ) -> Iterator[Result]:
        if labels is None:
            return super().map(schema, None, keep, work)
        numbers = labels.of_values(self.labels)

        def label_and_work(cells: Cells, batch: Batch) -> Result:
            rows = cells.records - 1
            weights = batch.weights if self._weights is None else self._weights[rows]
            return work(cells, replace(batch, labels=numbers[rows], weights=weights))

        return super().map(schema, None, keep, label_and_work)

    def chunks(self, selection: Selection) -> Iterator[Chunk]:
        if self._matrix is None and self.names is None and selection.layout == _SPARSE_LAYOUT:
            self._matrix = scipy.sparse.csr_array(np.column_stack(self._columns).astype(float))
        if self._matrix is not None:
            return self._sparse_chunks(selection)
        return self._table_chunks(selection)

    def _table_chunks(self, selection: Selection) -> Iterator[Chunk]:
        names = [*(self.names or selection.names_by_position(self.width, self.name))]
        if selection.layout is None and folded(selection.label or "") not in map(folded, names):
            names.append(selection.label or "")
        layout = Layout("table", tuple(names), self.names is not None)
        columns = {
            name: _to_arrow(self._columns[place]) if place < self.width else pa.nulls(self.rows)
            for name, place in selection.locate(layout, self.name).items()
        }
        step = rows_per_block([column.type for column in columns.values()])

        def split(start: int) -> Iterator[Cells]:
            pieces = {name: _whole(column.slice(start, step)) for name, column in columns.items()}
            share = min(start + step, self.rows) / self.rows
            yield arrow_cells(pieces, self.name, first_record=start + 1, share_read=share)

        for start in range(0, self.rows, step):
            yield Chunk(partial(split, start))

    def _sparse_chunks(self, selection: Selection) -> Iterator[Chunk]:
        """Rows become libsvm's `index:value` pairs, so that both give the same model."""
        matrix = self._matrix
        assert matrix is not None
        names = selection.locate(_SPARSE_LAYOUT, self.name, not_features={"qid"})

        def split(start: int, stop: int) -> Iterator[Cells]:
            block = matrix[start:stop]
            block.sum_duplicates()
            values = block.data if block.dtype.kind == "f" else block.data.astype(np.float64)
            texts = (pa.array(numbers).cast(pa.string()) for numbers in (block.indices, values))
            pairs = pa.ListArray.from_arrays(block.indptr, pc.binary_join_element_wise(*texts, ":"))
            pieces = dict.fromkeys(names, pa.nulls(stop - start)) | {
                PAIRS: pc.binary_join(pairs, " ")
            }
            cells = arrow_cells(
                pieces, self.name, first_record=start + 1, share_read=stop / self.rows
            )
            yield replace(cells, forms={PAIRS: "weighted"})

        ends, start = matrix.indptr.astype(np.int64) + np.arange(self.rows + 1), 0
        while start < self.rows:
            stop = max(int(np.searchsorted(ends, ends[start] + _ENTRIES_PER_BLOCK)) - 1, start + 1)
            yield Chunk(partial(split, start, stop))
            start = stop


def _columns_of(table: Any) -> tuple[list[str] | None, list[Any]]:
    if isinstance(table, Mapping) or hasattr(table, "iloc"):
        if getattr(table, "ndim", 2) != 2:
            raise InputError("X must be a table, with rows and columns")
        pairs = [*table.items()]
        if any(isinstance(x, str) or not hasattr(x, "__len__") for _, x in pairs):
            raise InputError("X is a dict of single values; put one row in a list, as [row]")
        return [str(name) for name, _ in pairs], [column for _, column in pairs]
    if hasattr(table, "__arrow_c_stream__"):
        table = pa.table(table)
        return table.column_names, table.columns
    if isinstance(table, Sequence) and len(table) and all(isinstance(x, Mapping) for x in table):
        keys = dict.fromkeys(key for row in table for key in row)
        return [*map(str, keys)], [[row.get(key) for row in table] for key in keys]
    # As objects, since NumPy would make floats of large IDs beside a decimal.
    matrix = np.asarray(table, None if hasattr(table, "dtype") else object)
    if matrix.ndim != 2:
        raise InputError(f"X must be a table, with rows and columns, not of shape {matrix.shape}")
    return None, [*matrix.T]


def _to_arrow(column: Any) -> Any:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        # Arrow takes no mix of types, and no integer past 64 bits.
        return pa.array([cell_text(value).encode(errors="surrogateescape") for value in column])


def _whole(column: Any) -> Any:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
