"""What the first rows of a log say about how to learn it."""

from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn, is_rising
from manyhot.data.log import Log
from manyhot.data.rows import RowStream
from manyhot.models.losses import loss_of

_ROWS = 20_000
_MAX_FEATURES = 1 << 22
# Weights count rows if they are whole multiples of the least, this varied and this uneven.
_LEAST_DISTINCT_COUNTS = 5
_LEAST_TOP_COUNT = 10
_ROUNDING = 1e-6


@dataclass(frozen=True)
class TimeOrder:
    """How a log is in order of time. There is no `column` if its first rows are all of one time."""

    column: Column | None = None
    is_newest_first: bool = False

    @property
    def hold_out(self) -> str:
        """How to hold out the latest rows."""
        return "time" if self.column is None else f"time:{self.column.name}"


def unit_of_counts(log: Log, schema: Schema) -> float | None:
    """The weight of one row, if the log's weights say how many equal rows each stands for."""
    if not log.has_weights(schema):
        return None
    if schema.trials is not None and schema.weight is None:
        return 1.0
    ahead = log.repeatable()
    ahead.threads = 1  # No thread may go on reading a stream.
    labels = loss_of(schema).label_reader(schema)
    rows = RowStream(batch for _, batch in ahead.read(schema, labels))
    sample = rows.sample(_ROWS, _MAX_FEATURES)
    weights = np.unique(sample.weights[sample.weights > 0]) if sample else np.empty(0)
    if len(weights) < _LEAST_DISTINCT_COUNTS:
        return None
    counts = weights / weights[0]
    are_whole = np.allclose(counts, counts.round(), rtol=0, atol=_ROUNDING)
    return float(weights[0]) if are_whole and counts[-1] >= _LEAST_TOP_COUNT else None


def likely_rows(log: Log, schema: Schema) -> float | None:
    """About how many rows a log has, by the size of its first. A stream gives None."""
    if log.is_stream:
        return None
    rows, share = 0, None
    for cells in log.blocks(schema.selection(labelled=True)):
        share = log.share_read(cells)
        if (rows := rows + len(cells)) >= _ROWS:
            return rows / share if share else None
    return rows


def find_time_order(log: Log, schema: Schema) -> TimeOrder | None:
    """None if no column of times is in order."""
    columns = [column for column in schema.columns if column.role == "time"]
    for column, seconds in zip(columns, _first_times(log, schema, columns), strict=True):
        seconds = seconds[~np.isnan(seconds)]
        if len(seconds) < 2:
            continue
        if not np.ptp(seconds):
            # A long log's first rows may all be of one day.
            if len(seconds) >= _ROWS:
                return TimeOrder()
        elif is_rising(seconds):
            return TimeOrder(column)
        elif is_rising(seconds[::-1]):
            return TimeOrder(column, is_newest_first=True)
    return None


def _first_times(log: Log, schema: Schema, columns: list[Column]) -> list[Array]:
    if not columns:
        return []
    readers = [TimeColumn(column) for column in columns]
    names = [column.name for column in columns]
    pieces = [np.empty((len(columns), 0))]
    rows = 0
    for cells in log.repeatable().blocks(schema.selection(labelled=True, others=names)):
        pieces.append(np.stack([reader.seconds(cells) for reader in readers]))
        if (rows := rows + len(cells)) >= _ROWS:
            break
    return [*np.hstack(pieces)[:, :_ROWS]]
