"""Read tables in memory: pandas, Polars, Arrow, NumPy, SciPy, and lists or dicts of values."""

from collections.abc import Callable, Iterator, Sequence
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
from manyhot.data.features.label_columns import MAX_NUMBER
from manyhot.data.features.labels import LabelReader
from manyhot.data.features.schema import Schema
from manyhot.data.formats.arrow import ArrowColumns, arrow_cells, unreadable
from manyhot.data.formats.chunks import Chunk
from manyhot.data.formats.sparse_text import PAIRS
from manyhot.data.frame_columns import arrow_fields, columns_of
from manyhot.data.log import Log, Result
from manyhot.data.selection import Layout, Selection, find_columns, folded
from manyhot.data.spelling.python import NoSpellingError
from manyhot.errors import InputError
from manyhot.options import as_names

_SPARSE_LAYOUT = Layout("libsvm", ("label", "qid", PAIRS))
_ENTRIES_PER_BLOCK = 1 << 18


class Frame(Log):
    """A log whose labels and weights, if it has any, stand beside the table."""

    def __init__(self, table: Any, threads: int | None = None, reader: str = "the model") -> None:
        """`reader` is what messages call the one that is given the table."""
        super().__init__([], None, threads)
        self.name = "X"
        self._reader = reader
        self.labels = np.empty(0)
        self.label_names: list[str] = []
        self._weights: Array | None = None
        self._has_label: Array | bool = True
        self._matrix = None
        self.names: list[str] | None = None
        self._columns: list[Any] = []
        self._converted: dict[str, tuple[Any, Any]] = {}
        if scipy.sparse.issparse(table):
            self._matrix = scipy.sparse.csr_array(table)
            self.rows, self.width = self._matrix.shape
            return
        self.names, self._columns = columns_of(table)
        lengths = {len(column) for column in self._columns}
        if len(lengths) != 1:
            raise InputError("X must have columns, all of one length")
        self.rows, self.width = lengths.pop(), len(self._columns)

    def set_targets(self, y: Any, sample_weight: Any = None) -> None:
        """`y` is the labels, which may be a table of several, or the names of their columns."""
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None")
        if self._are_names(y):
            self.label_names = as_names(y)
            places = find_columns(self.label_names, self.names or [], self.name)
            columns = [self._columns[places[name]] for name in self.label_names]
            if len(columns) > 1:
                self.labels = _side_by_side(columns)
            else:
                self.labels, self._has_label = _with_gaps_filled(np.asarray(columns[0]))
        elif _has_several_columns(y):
            names, columns = columns_of(y)
            names = names or [f"label_{place + 1}" for place in range(len(columns))]
            self.label_names = [self._free_name(name, at) for at, name in enumerate(names)]
            self.labels = _side_by_side(columns)
        else:
            self.label_names = [self._free_name(getattr(y, "name", None))]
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

    def has_weights(self, schema: Schema) -> bool:
        return self._weights is not None or schema.trials is not None

    def _are_names(self, y: Any) -> bool:
        if isinstance(y, str):
            return True
        is_short = isinstance(y, list | tuple) and 0 < len(y) != self.rows
        return is_short and all(isinstance(name, str) and name in (self.names or ()) for name in y)

    def _free_name(self, wanted: object, place: int = 0) -> str:
        """A name for labels that no column of the table has."""
        if self._matrix is not None:
            return f"label_{place + 1}" if place else "label"
        if self.names is None:
            return str(self.width + place + 1)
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
        if len(self.label_names) != len(schema.labels):
            raise InputError(
                f"y has {len(self.label_names)} column(s), but the model has {len(schema.labels)}"
            )
        numbers, is_labelled = labels.of_values(self.labels)
        given = 1.0 if self._weights is None else self._weights
        weights = (is_labelled & self._has_label) * given

        def label_and_work(cells: Cells, batch: Batch) -> Result:
            rows = cells.records - 1
            own_labels, own_weights = labels.per_trial(cells, numbers[rows], weights[rows])
            return work(cells, replace(batch, labels=own_labels, weights=own_weights))

        return super().map(schema, None, [*keep, *as_names(schema.trials)], label_and_work)

    def chunks(self, selection: Selection) -> Iterator[Chunk]:
        if self._matrix is None and self.names is None and _is_sparse(selection.layout):
            self._matrix = scipy.sparse.csr_array(np.column_stack(self._columns).astype(float))
        if self._matrix is not None:
            return self._sparse_chunks(selection)
        return self._table_chunks(selection)

    def _table_chunks(self, selection: Selection) -> Iterator[Chunk]:
        table = self._arrow_table(selection)
        columns = ArrowColumns(table.schema, selection, self.name, header=self.names is not None)
        step = columns.block_rows

        def split(start: int) -> Iterator[Cells]:
            share = min(start + step, self.rows) / self.rows
            yield columns.cells(table.slice(start, step), first_record=start + 1, share_read=share)

        for start in range(0, self.rows, step):
            yield Chunk(partial(split, start))

    def _arrow_table(self, selection: Selection) -> Any:
        """A column that is not wanted is left empty. The others are converted only once."""
        names = self.names or self._names_by_position(selection)
        wanted = {folded(name) for name in selection.names}
        ignored = {folded(name) for name in selection.ignored}
        has_dots = any("." in name for name in selection.names)
        empty = pa.nulls(self.rows)
        pairs = []
        for name, column in zip(names, self._columns, strict=True):
            if selection.layout is None:
                is_wanted = folded(name) not in ignored
            else:
                is_wanted = folded(name) in wanted or (
                    has_dots and bool(selection.keys_below(name))
                )
            if not is_wanted:
                pairs.append((pa.field(name, pa.null()), empty))
            elif name in self._converted:
                pairs.append(self._converted[name])
            else:
                pairs += self._convert(name, column, selection)
        for label in selection.labels:
            if label in selection.names and folded(label) not in map(folded, names):
                pairs.append((pa.field(label, pa.null()), empty))
        fields, arrays = zip(*pairs, strict=True)
        return pa.Table.from_arrays(list(arrays), schema=pa.schema(fields))

    def _convert(self, name: str, column: Any, selection: Selection) -> list[tuple[Any, Any]]:
        try:
            pairs = list(arrow_fields(name, column, selection))
        except NoSpellingError as error:
            raise unreadable(self.name, name, str(error)) from None
        if pairs[0][0].name == name:
            self._converted[name] = pairs[0]
        return pairs

    def _names_by_position(self, selection: Selection) -> list[str]:
        """An array never holds the label, since one column too many would shift the others."""
        if selection.layout is None:
            return [str(place + 1) for place in range(self.width)]
        targets = {folded(name) for name in (*selection.labels, selection.weight) if name}
        names = [name for name in selection.layout.names if folded(name) not in targets]
        if len(names) != self.width:
            raise InputError(
                f"X has {self.width} features, but {self._reader} is expecting {len(names)} "
                "features as input"
            )
        return names

    def _sparse_chunks(self, selection: Selection) -> Iterator[Chunk]:
        """Rows become libsvm's `index:value` pairs, so that both give the same model."""
        matrix = self._matrix
        assert matrix is not None
        layout = replace(_SPARSE_LAYOUT, names=(*_SPARSE_LAYOUT.names, *selection.labels[1:]))
        names = selection.locate(layout, self.name, not_features={"qid"})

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


def _is_sparse(layout: Layout | None) -> bool:
    return layout is not None and layout.format == _SPARSE_LAYOUT.format


def _has_several_columns(y: Any) -> bool:
    shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
    return len(shape) == 2 and shape[1] > 1


def _with_gaps_filled(labels: Array) -> tuple[Array, Array | bool]:
    """A table's own column of labels may have gaps, as a file's may. Also returns the other rows.

    A gap gets a label that occurs, so that it makes no class.
    """
    try:
        has_label = np.asarray(pa.array(labels, from_pandas=True).is_valid())
    except (pa.ArrowException, OverflowError):
        return labels, True  # What is wrong with them is told when they are read.
    if has_label.all() or not has_label.any():
        return labels, True
    return np.where(has_label, labels, labels[has_label.argmax()]), has_label


def _side_by_side(columns: Sequence[Any]) -> Array:
    """Several labels, in which a missing one is NaN."""
    try:
        numbers = [pa.array(column, from_pandas=True).cast(pa.float64()) for column in columns]
    except pa.ArrowException:
        raise InputError("where y has several columns, each must hold numbers") from None
    return np.column_stack([np.asarray(column) for column in numbers])
