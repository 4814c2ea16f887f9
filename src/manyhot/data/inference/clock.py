"""Choose the clock: the column that tells when each row happened."""

import contextlib
from collections.abc import Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells, excerpt
from manyhot.data.features.clock import ClockReader
from manyhot.data.features.schema import Column, Schema
from manyhot.data.inference.columns import infer_columns
from manyhot.data.inference.samples import Sampler
from manyhot.data.log import Log
from manyhot.data.selection import folded
from manyhot.errors import InputError

# A time that many rows lack, such as that of the purchase, may follow from the label.
_LEAST_FILLED = 0.9


def named_clock(log: Log, schema: Schema, name: str) -> Column:
    """The column of this name, be it a feature or not. It must hold times or numbers."""
    column = _column(log, schema, name)
    if column.holds_times:
        return column
    if column.role not in ("integer", "amount"):
        raise InputError(
            f"column {excerpt(name)} holds neither times nor numbers, so it cannot be the clock"
        )
    return Column(column.name, "amount")


def likely_clock(log: Log, schema: Schema, ignored: Sequence[str]) -> Column | None:
    """Of the columns of times that nearly every row fills, the one with the latest values."""
    columns = list(schema.columns)
    for name in ignored:
        # A column may have been ignored because it cannot be read.
        with contextlib.suppress(InputError):
            columns.append(_column(log, schema, name))
    columns = [column for column in columns if column.role == "time"]
    if not columns:
        return None
    selection = schema.selection(labelled=True, others=[column.name for column in columns])
    blocks = Sampler(log, selection).blocks
    medians = {}
    for column in columns:
        times = _times(column, blocks)
        if np.mean(~np.isnan(times)) >= _LEAST_FILLED:
            medians[column] = np.nanmedian(times)
    return max(medians, key=medians.__getitem__, default=None)


def _column(log: Log, schema: Schema, name: str) -> Column:
    for column in schema.columns:
        if folded(column.name) == folded(name):
            return column
    sampler = Sampler(log, schema.selection(labelled=True, others=[name]))
    (column,) = infer_columns(sampler, [name], {}, None)
    return column


def _times(column: Column, blocks: Sequence[Cells]) -> Array:
    reader = ClockReader(column)
    return np.concatenate([reader.times(cells) for cells in blocks])
