"""Read what a row holds besides its features: labels, weight, trials and offset."""

from collections.abc import Callable

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.features.label_columns import (
    MAX_NUMBER,
    LabelColumn,
    amounts_and_ids,
    check_rows,
    empty_cells,
)
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.values import MISSING_IDS


class LabelReader:
    """The labels and weights of one log.

    Several labels are the columns of a matrix, in which an empty one is NaN. A row with no label
    gets weight 0. With trials, a label becomes its share of them, and they multiply the weight.
    """

    def __init__(
        self, schema: Schema, new_column: Callable[[], LabelColumn], *, within_trials: bool
    ) -> None:
        self._schema = schema
        self._columns = [new_column() for _ in schema.labels]
        self._within_trials = within_trials

    def read(self, cells: Cells) -> tuple[Array, Array]:
        schema = self._schema
        columns = []
        for name, reader in zip(schema.labels, self._columns, strict=True):
            is_empty = self._empty_labels(cells, name)
            columns.append((reader.read(cells, name, is_empty), is_empty))
        labels, is_labelled = _joined(columns)
        weights = np.ones(len(cells))
        if schema.weight is not None:
            may_lack = schema.layout.format in ("vw", "libsvm") or ~is_labelled
            weights = _read_numbers(cells, schema.weight, "a weight", 0, may_lack, default=1)
        return self.per_trial(cells, labels, weights * is_labelled)

    def of_values(self, values: Array) -> tuple[Array, Array]:
        """The labels of an estimator's `y`, before `per_trial`, and which rows have any."""
        if len(self._columns) == 1:
            return self._columns[0].of_values(values), np.ones(len(values), bool)
        columns = []
        for reader, column in zip(self._columns, values.T, strict=True):
            is_empty = np.isnan(column)
            labels = np.zeros(len(column))
            labels[~is_empty] = reader.of_values(column[~is_empty])
            columns.append((labels, is_empty))
        return _joined(columns)

    def per_trial(self, cells: Cells, labels: Array, weights: Array) -> tuple[Array, Array]:
        if (name := self._schema.trials) is None:
            return labels, weights
        trials = _read_numbers(cells, name, "a number of trials", 0, weights == 0)
        # With no trial, nothing can have happened.
        is_bounded = self._within_trials | (trials == 0)
        for label, counts in zip(self._schema.labels, np.atleast_2d(labels.T), strict=True):
            is_over = is_bounded & (np.abs(counts) > trials)
            check_rows(~is_over, cells, name, f"which is too few trials for its {label!r}")
        shares = (labels.T / np.where(trials > 0, trials, 1)).T
        return shares.clip(-MAX_NUMBER, MAX_NUMBER), np.minimum(weights * trials, MAX_NUMBER)

    def _empty_labels(self, cells: Cells, column: str) -> Array:
        if len(self._columns) > 1:
            return np.isin(cells.ids(column), MISSING_IDS.view(np.int64))
        # NA may be a class.
        return empty_cells(cells, column)


def read_bases(cells: Cells, schema: Schema) -> Array | None:
    """Each row's offset, if the model has one."""
    if schema.offset is None:
        return None
    may_lack = schema.layout.format == "vw"
    return _read_numbers(cells, schema.offset, "an offset", -MAX_NUMBER, may_lack)


def _joined(columns: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The labels of all columns, and which rows have any, from each one's labels and gaps."""
    if len(columns) == 1:
        labels, is_empty = columns[0]
        return labels, ~is_empty
    labels, is_empty = (np.column_stack(arrays) for arrays in zip(*columns, strict=True))
    is_labelled = np.asarray(~is_empty.all(1))
    labels[is_empty & is_labelled[:, None]] = np.nan
    return labels, is_labelled


def _read_numbers(
    cells: Cells, column: str, what: str, least: float, may_lack: Array | bool, default: float = 0
) -> Array:
    """In the rows that `may_lack` their number, an empty cell is the `default`."""
    amounts, _ = amounts_and_ids(cells, column)
    if np.any(may_lack):
        amounts[empty_cells(cells, column) & may_lack] = default
    problem = f"which is not {what}: a number from {least:g} to {MAX_NUMBER:g}"
    check_rows((amounts >= least) & (amounts <= MAX_NUMBER), cells, column, problem)
    return amounts
