"""Settle how a column of times is read: its zone, the order of its dates, and its months."""

from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.features.schema import Column
from manyhot.data.features.times import TimeColumn, digits_order, written_zone
from manyhot.data.inference.look_ahead import LookAhead

_YEAR = 365 * 86_400
# The share of the times at each end that may be strays, such as 1970-01-01.
_STRAYS = 0.02


def time_column(name: str, values: Cells, look: LookAhead, zone: str | None) -> Column:
    """The column of these first `values`, with months. `zone` is the user's."""
    if not len(values):
        return Column(name, "time", has_months=True, zone=zone or values.zones.get(name, "UTC"))
    order = digits_order(name, values)
    zone = zone or written_zone(name, values, order)
    column = Column(name, "time", has_months=True, date_order=order, zone=zone)
    reader = TimeColumn(column)
    # Whole blocks first, since a later date may settle the order of day and month.
    for cells in look.first_blocks:
        reader.seconds(cells)
    if np.isnan(reader.seconds(values)).all():
        raise values.fault(0, name, "which is not a time in a spelling that manyhot reads")
    return replace(column, date_order=reader.order or order)


def spans_a_year(column: Column, look: LookAhead) -> bool:
    """Within one year a month is no season, and would take a lasting change for its own effect.

    Past the far rows, a file is taken to go on as it began, and a stream to add nothing.
    """
    reader = TimeColumn(column)
    if _span_of(np.concatenate([*map(reader.seconds, look.first_rows)])) > _YEAR:
        return True
    seconds = np.concatenate([*map(reader.seconds, look.far_rows())])
    seen = _span_of(seconds)
    # Rows in no order show their whole span by half way, so only its growth is carried on.
    growth = seen - _span_of(seconds[: len(seconds) // 2])
    share = look.far_share
    halves_left = 2 * (1 - share) / share if share else 0
    return seen + growth * halves_left > _YEAR


def _span_of(seconds: Array) -> float:
    known = seconds[~np.isnan(seconds)]
    if not len(known):
        return 0.0
    first, last = np.quantile(known, [_STRAYS, 1 - _STRAYS], method="nearest")
    return float(last - first)
