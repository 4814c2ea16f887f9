"""What a training has decided by itself, for its summary."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.models.model import Model
from manyhot.training.job import Job
from manyhot.training.level import Level
from manyhot.training.plan import Order, Plan
from manyhot.training.rows.reading import RowCounts, mean_labels
from manyhot.training.start import StartingModel
from manyhot.wording import Decision

_ASKED = "as asked"


def decisions(
    job: Job,
    start: StartingModel,
    model: Model,
    plan: Plan,
    counts: RowCounts,
    held_out: int,
    level: Level | None,
) -> Iterator[Decision]:
    schema, options = model.schema, job.options
    for name in () if start.earlier else schema.dropped:
        yield _decision(f"column {name!r}", "left out", "only labelled rows fill it", "--role")
    yield _clock(schema, is_asked=start.settings.time is not None)
    yield _decision("order", plan.order.value, _why_order(job, plan), "--shuffle, --no-shuffle")
    if level:
        yield _level(model, level)
    if start.ripe:
        chosen = f"learned until {_time_text(schema, start.ripe.until)}"
        why = f"{counts.waiting:,} rows are later, or have no time"
        yield _decision("label delay", chosen, why, "--label-delay")
    if held_out:
        yield _hold_out(plan, schema, held_out, is_asked=options.hold_out is not None)
    if start.kind.has_beliefs and job.log.has_weights(schema) and schema.trials is None:
        chosen, why = "relative", "the first rows show no grouping"
        if plan.weight_unit:
            chosen, why = "counts of equal rows", "the first rows look grouped"
        why = why if options.counts is None else _ASKED
        yield _decision("weights", chosen, why, "--counts, --no-counts")


def _clock(schema: Schema, *, is_asked: bool) -> Decision:
    chosen, why = "none", "no column has a time in nearly every row"
    if schema.clock:
        chosen, why = schema.clock.name, "it has the latest times"
    return _decision("clock", chosen, _ASKED if is_asked else why, "--time")


def _hold_out(plan: Plan, schema: Schema, rows: int, *, is_asked: bool) -> Decision:
    if plan.hold_out == "random":
        chosen, why = f"{rows:,} random rows", "there is no clock"
    elif schema.clock:
        chosen, why = f"the latest {rows:,} rows", "new rows will be later too"
    else:
        chosen, why = f"the last {rows:,} rows", "neighbouring rows may give each other away"
    if is_asked:
        chosen, why = f"{rows:,} rows, by {plan.hold_out}", _ASKED
    return _decision("hold-out", chosen, why, "--hold-out")


def _why_order(job: Job, plan: Plan) -> str:
    if job.options.shuffle is not None or job.partial:
        return _ASKED
    if plan.was_misled:
        return "the labels move with the given order"
    if plan.order is Order.GIVEN:
        return "no sign that it misleads"
    return "it suits this model's passes"


def _level(model: Model, level: Level) -> Decision:
    chosen = "all rows" if level.chosen.all() else "the latest rows"
    if level.days and not level.chosen.all():
        chosen = "the last day" if level.days == 1 else f"the last {level.days:,} days"
    rate = model.learner.baseline.negative_rate
    sample = level.sample
    # Without their features, which would be copied for nothing.
    sample = replace(sample, rows=Batch.join_without_features([sample.rows]))
    own = mean_labels(model.loss, sample.weighted(level.chosen), rate)
    whole = mean_labels(model.loss, sample.weighted(np.ones_like(level.chosen)), rate)
    farthest = int(np.abs(own - whole).argmax())
    of_label = f" of {model.loss.names[farthest]}" if model.loss.names else ""
    why = f"the mean{of_label} is {own[farthest]:.4g}"
    if not level.chosen.all():
        why += f" there, and {whole[farthest]:.4g} in the whole log"
    return _decision("level", chosen, why, "--level")


def _time_text(schema: Schema, time: float) -> str:
    if schema.clock and schema.clock.holds_times:
        return str(datetime(1970, 1, 1) + timedelta(seconds=round(time)))
    return f"{time:.15g}"


def _decision(what: str, chosen: str, why: str, option: str) -> Decision:
    return Decision(what=what, chosen=chosen, why=why, option=option)
