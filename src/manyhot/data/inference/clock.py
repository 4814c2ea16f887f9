"""Choose the clock: the column that tells when each row happened."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import excerpt
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn, holds_times, is_rising
from manyhot.data.inference.look_ahead import LookAhead
from manyhot.data.inference.numbers import DistinctValues
from manyhot.data.inference.times import time_column
from manyhot.data.log import Log
from manyhot.data.selection import folded
from manyhot.errors import InputError

# A time that many rows lack, such as that of the purchase, may follow from the label.
_LEAST_FILLED = 0.9
# An honest span, such as the time since signing up, tells the label far less well than this.
_TELLING_AUC = 0.85
# With fewer rows on either side, chance alone could reach that.
_LEAST_ROWS_OF_LABEL = 10


def named_clock(log: Log, schema: Schema, name: str) -> Column:
    """The column of this name, be it a feature or not. It must hold times or numbers."""
    if folded(name) in map(folded, schema.special_names):
        raise InputError(
            f"column {excerpt(name)} is the label or weight, so it cannot be the clock"
        )
    column = next((x for x in schema.columns if folded(x.name) == folded(name)), None)
    column = column or _other_column(_first_look(log, schema, [name]), name)
    if column.holds_times:
        return column
    if column.role not in ("integer", "amount"):
        raise InputError(
            f"column {excerpt(name)} holds neither times nor numbers, so it cannot be the clock"
        )
    return Column(column.name, "amount")


def likely_clock(
    log: Log, schema: Schema, ignored: Sequence[str], look: LookAhead | None = None
) -> Column | None:
    """Of the columns of times that nearly every row fills, the one with the latest values.

    A column may be ignored because it follows from the label, as `last_seen` does from churn. So
    it counts only if no feature does, and if the log is in its order. `look` is one that has the
    schema's columns.
    """
    times = {}
    if features := [column for column in schema.columns if column.role == "time"]:
        look = look or _first_look(log, schema, [column.name for column in features])
        times = _filled((column, look) for column in features)
        labels = np.concatenate([cells.ids(schema.labels[0]) for cells in look.first_blocks])
        times = {
            column: own
            for column, own in times.items()
            if not any(_follows_label(own - other, labels) for other in times.values())
        }
    if not times:
        others = _filled(_ignored_times(log, schema, ignored))
        times = {column: x for column, x in others.items() if _is_in_order(x)}
    return max(times, key=lambda column: np.nanmedian(times[column]), default=None)


def _filled(candidates: Iterable[tuple[Column, LookAhead]]) -> dict[Column, Array]:
    """The first times of each column that nearly every row fills."""
    found = {}
    for column, look in candidates:
        times = np.concatenate([*map(TimeColumn(column).seconds, look.first_blocks)])
        if np.mean(~np.isnan(times)) >= _LEAST_FILLED:
            found[column] = times
    return found


def _follows_label(lags: Array, labels: Array) -> bool:
    """Whether a time lags another by a span that gives the label away, as `updated_at` may."""
    values, counts = np.unique(labels, return_counts=True)
    is_usual, is_known = labels == values[counts.argmax()], ~np.isnan(lags)
    usual, others = np.sort(lags[is_usual & is_known]), lags[~is_usual & is_known]
    if min(len(usual), len(others)) < _LEAST_ROWS_OF_LABEL or np.nanmean(lags) <= 0:
        return False
    ranks = usual.searchsorted(others, "left") + usual.searchsorted(others, "right")
    auc = ranks.mean() / 2 / len(usual)
    return bool(max(auc, 1 - auc) > _TELLING_AUC)


def _is_in_order(times: Array) -> bool:
    times = times[~np.isnan(times)]
    return not np.ptp(times) or is_rising(times) or is_rising(times[::-1])


def _ignored_times(
    log: Log, schema: Schema, names: Sequence[str]
) -> Iterator[tuple[Column, LookAhead]]:
    """A column may have been ignored because it cannot be read, so these get a look apart."""
    if not names:
        return
    try:
        look = _first_look(log, schema, names)
    except InputError:
        for name in names if len(names) > 1 else ():
            yield from _ignored_times(log, schema, [name])
        return
    for name in names:
        with contextlib.suppress(InputError):
            if (column := _other_column(look, name)).role == "time":
                yield column, look


def _first_look(log: Log, schema: Schema, names: Sequence[str]) -> LookAhead:
    return LookAhead(log, schema.selection(labelled=True, others=names))


def _other_column(look: LookAhead, name: str) -> Column:
    """One that is no feature, judged only as far as a clock needs. An empty one may hold times."""
    values = look.first_values(name)
    if not len(values) or holds_times(name, values):
        return time_column(name, values, look, None)
    return Column(name, DistinctValues.of(values, name).role)
