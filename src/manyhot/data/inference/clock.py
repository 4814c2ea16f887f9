"""Choose the clock: the column that tells when each row happened."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from manyhot.data.cells import excerpt
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn, holds_times
from manyhot.data.inference.look_ahead import LookAhead
from manyhot.data.inference.numbers import Distinct
from manyhot.data.inference.times import time_column
from manyhot.data.log import Log
from manyhot.data.selection import folded
from manyhot.errors import InputError

# A time that many rows lack, such as that of the purchase, may follow from the label.
_LEAST_FILLED = 0.9


def named_clock(log: Log, schema: Schema, name: str) -> Column:
    """The column of this name, be it a feature or not. It must hold times or numbers."""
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

    `look` is one that has the schema's columns.
    """
    candidates = []
    if features := [column for column in schema.columns if column.role == "time"]:
        look = look or _first_look(log, schema, [column.name for column in features])
        candidates += [(column, look) for column in features]
    candidates += _ignored_times(log, schema, ignored)
    medians = {}
    for column, its_look in candidates:
        times = np.concatenate([*map(TimeColumn(column).seconds, its_look.first_blocks)])
        if np.mean(~np.isnan(times)) >= _LEAST_FILLED:
            medians[column] = np.nanmedian(times)
    return max(medians, key=medians.__getitem__, default=None)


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
    return Column(name, Distinct.of(values, name).role)
