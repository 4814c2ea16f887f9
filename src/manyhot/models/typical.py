"""Set a learner's stand-ins from the rows whose level it is to end at.

Where a column's values take turns in time, as day numbers and versions do, every coming row has
a new value. So there the stand-ins must give these rows' level exactly.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.crossing import first_ids, single_valued_fields
from manyhot.data.features.schema import Schema
from manyhot.kernels.cpu.serving import NEW, TYPICAL_ID
from manyhot.models.learner import Learner
from manyhot.models.losses import loss_of
from manyhot.models.stand_ins import StandIns
from manyhot.ranks import Ranks

# A run has at least this many rows, and this share of all those since its value first came.
_LEAST_ROWS = 32
_LEAST_SHARE = 0.9
# The last value is that of the row at this share of the times, since a few may be years off.
_END = 0.998
_NEW_ID = TYPICAL_ID + 1
# Each step leaves a small share of the gap between two levels.
_STEPS = 3


class WithStandIns(Learner, Protocol):
    stand_ins: StandIns

    def measure_stand_ins(self, own: Batch) -> StandIns:
        """Those that some rows give. All ranks call it together, each with its own."""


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


def set_stand_ins(learner: WithStandIns, batches: Iterable[Batch], unit: Array | float) -> None:
    """`unit` is what a weight of 1 adds to an output."""
    held = [*batches]
    if not held:
        return
    rows, schema = Batch.join(held), learner.setup.schema
    earlier, found = learner.stand_ins, learner.measure_stand_ins(rows.own_rows()[1])
    if runs := _find_last_runs(rows, schema, learner.setup.ranks):
        learner.stand_ins = found
        _prepare_next_run(learner, rows, runs, unit)
        found = learner.stand_ins
    learner.stand_ins = earlier.followed_by(found, len(rows))


def _prepare_next_run(
    learner: WithStandIns, rows: Batch, runs: _LastRuns, unit: Array | float
) -> None:
    """Let the rows keep their level when they are moved to the next run.

    Values that come together, as a day does with a version or with a range of day numbers, divide
    an effect among them by chance. So those that stay are taken as they last were, and the new
    value of the quickest column makes up the rest.
    """
    assert rows.times is not None
    schema, vectors = learner.setup.schema, learner.stand_ins.vectors.copy()
    quickest = schema.names[runs.quickest]
    is_in_runs = np.array([not runs.names.isdisjoint(names) for names in schema.field_members])
    stays = is_in_runs & [quickest not in names for names in schema.field_members]
    last_rows = rows.take(np.flatnonzero(rows.times >= runs.start))
    last = learner.measure_stand_ins(last_rows.own_rows()[1]).vectors
    vectors[stays, NEW] = last[stays, NEW]
    vectors[runs.quickest, NEW, 1:] = last[runs.quickest, NEW, 1:]
    learner.stand_ins = StandIns(vectors)

    loss = loss_of(schema)

    def level_of(outputs: Array) -> Array:
        means = np.average(loss.link(outputs), 0, rows.weights, keepdims=True)
        return loss.unlink(means).ravel()

    level = level_of(learner.outputs_for_learned(rows))
    moved = replace(rows, ids=np.where(is_in_runs[rows.fields], _NEW_ID, rows.ids))
    for _ in range(_STEPS):
        gap = level - level_of(learner.outputs(moved))
        vectors[runs.quickest, NEW, 0, : len(gap)] += gap / np.where(unit, unit, 1)


def _find_last_runs(rows: Batch, schema: Schema, ranks: Ranks) -> _LastRuns | None:
    """It goes by the clock alone, never by the rows' order. All ranks call it together."""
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
