"""Set a learner's stand-ins from the rows whose level it is to end at.

Where a column's values take turns in time, as day numbers and versions do, every coming row has
a new value. So it has in a column of times, until a week has been learned. There the stand-ins
must give these rows' level exactly.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.crossing import first_ids, single_valued_fields
from manyhot.data.features.schema import Schema
from manyhot.kernels.cpu.serving import NEW, TYPICAL_ID
from manyhot.models.learner import Learner
from manyhot.models.losses import loss_of
from manyhot.ranks import Ranks

# A run has at least this many rows, and this share of all those since its value first came.
_LEAST_ROWS = 32
_LEAST_SHARE = 0.9
# The last value is that of the row at this share of the times, since a few may be years off.
_END = 0.998
_NEW_ID = TYPICAL_ID + 1
# Each step leaves a small share of the gap between two levels.
_STEPS = 3
_MATCHED_ROWS = 8192
# Positions among a time's features, as `data.kernels.features` writes them.
_HOUR, _WEEKDAY = 1, 2
_WEEK = 7 * 86_400


@dataclass(frozen=True)
class _LastRuns:
    """The columns whose last value has lasted since it first came.

    Attributes:
        quickest: the field of the one that changes most often.
        start: when its last value came.
    """

    names: frozenset[str]
    quickest: int
    start: float


def set_stand_ins(learner: Learner, batches: Iterable[Batch]) -> None:
    """The rows are among those that it has learned. All ranks call it together."""
    # Under hashed weights, no value is known to be new.
    if learner.setup.settings.hashed_weights or not (held := [*batches]):
        return
    rows, schema = Batch.join(held), learner.setup.schema
    earlier, found = learner.stand_ins, learner.measure_stand_ins(rows.own_rows()[1])
    learner.stand_ins = found
    changing: frozenset[str] = frozenset()
    if runs := _find_last_runs(rows, schema, learner.setup.ranks):
        changing = runs.names
        _keep_last_values(learner, rows, runs)
        _match_level(learner, rows, changing, (runs.quickest, 0))
    for field, column in enumerate(schema.columns):
        if column.role == "time" and not _span_a_week(rows):
            _match_level(learner, rows, changing | {column.name}, (field, _WEEKDAY))
    learner.stand_ins = earlier.followed_by(found, len(rows))


def _keep_last_values(learner: Learner, rows: Batch, runs: _LastRuns) -> None:
    """Let what outlasts the quickest column's last run stand in as it was in that run.

    Values that come together, as a day does with a version or with a range of day numbers, divide
    an effect among them by chance. So the mean of earlier ones would not fit with the last.
    """
    assert rows.times is not None
    schema, vectors = learner.setup.schema, learner.stand_ins.vectors
    quickest = schema.names[runs.quickest]
    stays = _fields_with(runs.names, schema) & ~_fields_with({quickest}, schema)
    last_rows = rows.take(np.flatnonzero(rows.times >= runs.start))
    last = learner.measure_stand_ins(last_rows.own_rows()[1]).vectors
    vectors[stays, NEW] = last[stays, NEW]
    vectors[runs.quickest, NEW, 1:] = last[runs.quickest, NEW, 1:]


def _match_level(learner: Learner, rows: Batch, names: Set[str], place: tuple[int, int]) -> None:
    """Move the stand-in at a field and position, until new values in `names` keep the level."""
    schema, loss = learner.setup.schema, loss_of(learner.setup.schema)
    rows = rows.take(np.arange(0, len(rows), len(rows) // _MATCHED_ROWS + 1))

    def level_of(outputs: Array) -> Array:
        means = np.average(loss.link(outputs), 0, rows.weights, keepdims=True)
        return loss.unlink(means).ravel()

    is_new = _fields_with(names, schema)[rows.fields]
    # The hour of the day is known tomorrow too.
    is_time = np.array([column.role == "time" for column in schema.columns])
    is_new &= ~(np.isin(rows.fields, np.flatnonzero(is_time)) & (_positions(rows) == _HOUR))
    moved = replace(rows, ids=np.where(is_new, _NEW_ID, rows.ids))
    level = level_of(learner.outputs_for_learned(rows))
    field, position = place
    unit = learner.output_unit
    for _ in range(_STEPS):
        gap = level - level_of(learner.outputs(moved))
        learner.stand_ins.vectors[field, NEW, position, : len(gap)] += gap / np.where(unit, unit, 1)


def _fields_with(names: Set[str], schema: Schema) -> Array:
    return np.array([not names.isdisjoint(members) for members in schema.field_members])


def _positions(rows: Batch) -> Array:
    """How many features of its cell come before each."""
    numbers = np.arange(len(rows.ids))
    is_first = (np.diff(rows.fields, prepend=-1) != 0) | (np.diff(rows.examples, prepend=-1) != 0)
    positions: Array = numbers - np.maximum.accumulate(numbers * is_first)
    return positions


def _span_a_week(rows: Batch) -> bool:
    """Whether the rows span a week, so that no weekday will be new."""
    times = np.empty(0) if rows.times is None else rows.times[~np.isnan(rows.times)]
    return bool(len(times) and np.ptp(times) >= _WEEK)


def _find_last_runs(rows: Batch, schema: Schema, ranks: Ranks) -> _LastRuns | None:
    """The runs by the clock, never by the rows' order. All ranks call it together."""
    # The hours and weekdays of a column of times come round again.
    fields = [x for x in single_valued_fields(schema) if schema.columns[x].role != "time"]
    if rows.times is None or not fields:
        return None
    chosen, own = rows.own_rows()
    places = np.full(len(schema.field_members), -1)
    places[fields] = range(len(fields))
    is_timed = ~np.isnan(rows.times[chosen])
    times = ranks.all_gather("the runs", rows.times[chosen][is_timed])
    columns = ranks.all_gather("the runs", first_ids(own, places).T[is_timed]).T
    if not len(times):
        return None
    last = times.argsort(kind="stable")[int(len(times) * _END)]

    starts, values = {}, {}
    for field, ids in zip(fields, columns, strict=True):
        if (start := _start_of_run(ids == ids[last], times)) is not None:
            starts[field], values[field] = start, len(np.unique(ids))
    if not starts:
        return None
    quickest = max(values, key=values.__getitem__)
    return _LastRuns(frozenset(schema.names[field] for field in starts), quickest, starts[quickest])


def _start_of_run(has_value: Array, times: Array) -> float | None:
    start = float(times[has_value].min())
    since = np.count_nonzero(times >= start)
    is_run = np.count_nonzero(has_value) >= max(_LEAST_SHARE * since, _LEAST_ROWS)
    return start if is_run and since < len(times) else None
