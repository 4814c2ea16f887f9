"""What a finished training tells its user: its figures, its decisions, and what looks wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.selection import folded, is_unnamed
from manyhot.models.diagnostics.leaks import leaking_columns
from manyhot.models.diagnostics.unseen import changed_columns
from manyhot.models.model import Model
from manyhot.training.job import Job
from manyhot.training.level import Level
from manyhot.training.plan import Order, Plan
from manyhot.training.rows.cached import CachedRows
from manyhot.training.rows.order import label_columns
from manyhot.training.rows.reading import RowCounts, mean_labels
from manyhot.training.start import StartingModel
from manyhot.training.state import REFIT, TrainingState
from manyhot.wording import Decision

_ASKED = "as asked"
# A model is clearly worse than a constant from this many times its loss, on this many rows.
_CLEARLY_WORSE, _LEAST_ROWS = 1.05, 1_000
# A rate has jumped if it has changed by this factor, and by this many standard errors.
_JUMP, _SIGNIFICANT = 1.25, 5


@dataclass
class Outcome:
    """A log that has been learned, by the `plan` that held in the end.

    Attributes:
        level: the rows whose rate the model was given, if it was.
        over_constant: its loss on those rows, over a constant's.
    """

    state: TrainingState
    plan: Plan
    counts: RowCounts
    cached: CachedRows | None = None
    level: Level | None = None
    over_constant: float | None = None


def summarise(start: StartingModel, outcome: Outcome) -> dict[str, Any]:
    """Its losses are progressive: in the first pass, each row is scored and then learned."""
    job, state, counts, cached = start.job, outcome.state, outcome.counts, outcome.cached
    model, position = state.model, state.position
    earlier = start.earlier.schema if start.earlier else None
    first_learned = {*model.schema.names} - {*(earlier.names if earlier else ())}
    leaks = []
    if first_learned:
        leaks = leaking_columns(model.schema, counts.sample.balanced(), first_learned)
    is_judged = outcome.over_constant is not None and counts.kept >= _LEAST_ROWS
    return {
        "model": model.kind,
        "loss": model.schema.loss,
        "rows": counts.rows,
        "skipped_rows": counts.skipped,
        "thinned_rows": counts.rows - counts.skipped - counts.kept,
        "total_rows": model.rows,
        **state.curve.progressive.headline(),
        "epochs": position.best_at // len(cached.training) if cached else 1,
        "valid": _validation(state, len(cached.valid)) if cached and cached.valid else None,
        **model.learner.sizes(),
        "ranks": job.ranks.size,
        "shuffled": outcome.plan.order is Order.SHUFFLED,
        "decisions": [
            Decision(what=what, chosen=chosen, why=why, option=option)
            for what, chosen, why, option in _decisions(start, outcome)
        ],
        **model.schema.describe_targets(),
        "settings": model.learner.setup.settings.to_saved(),
        "columns": model.schema.describe(),
        "unused_columns": list(job.log.unread_columns),
        "leaking_columns": leaks,
        "new_columns": _new_columns(job, earlier) if earlier else [],
        "changed_columns": changed_columns(model.unseen),
        "constant_labels": list(counts.one_sided),
        "rate_jumps": [] if job.partial or not counts.kept else _rate_jumps(start, model, counts),
        "worse_than_constant": is_judged and not (outcome.over_constant or 0) < _CLEARLY_WORSE,
    }


def _validation(state: TrainingState, rows: int) -> dict[str, Any]:
    position = state.position
    refit = None
    if position.done:
        refit = "anew" if position.stage == REFIT else "on top"
    return {"rows": rows, "hold_out": position.hold_out, "refit": refit, **position.best_metrics}


def _decisions(start: StartingModel, outcome: Outcome) -> Iterator[tuple[str, str, str, str]]:
    """The fields of each `Decision`."""
    job, plan, model = start.job, outcome.plan, outcome.state.model
    schema, options = model.schema, job.options
    for name in () if start.earlier else schema.dropped:
        yield f"column {name!r}", "left out", "only labelled rows fill it", "--role"
    chosen, why = "none", "no column has a time in nearly every row"
    if schema.clock:
        chosen, why = schema.clock.name, "it has the latest times"
    yield "clock", chosen, why if start.settings.time is None else _ASKED, "--time"
    yield "order", plan.order.value, _why_order(job, plan), "--shuffle, --no-shuffle"
    if outcome.level:
        yield "level", *_level(model, outcome.level), "--level"
    if start.ripe:
        chosen = f"learned until {_time_text(schema, start.ripe.until)}"
        why = f"{outcome.counts.waiting:,} rows are later, or have no time"
        yield "label delay", chosen, why, "--label-delay"
    if outcome.cached and outcome.cached.held_out:
        yield "hold-out", *_hold_out(job, plan, schema, outcome.cached.held_out), "--hold-out"
    if start.kind.has_beliefs and job.log.has_weights(schema) and schema.trials is None:
        chosen, why = "relative", "the first rows show no grouping"
        if plan.weight_unit:
            chosen, why = "counts of equal rows", "the first rows look grouped"
        yield "weights", chosen, why if options.counts is None else _ASKED, "--counts, --no-counts"


def _hold_out(job: Job, plan: Plan, schema: Schema, rows: int) -> tuple[str, str]:
    if job.options.hold_out is not None:
        return f"{rows:,} rows, by {plan.hold_out}", _ASKED
    if plan.hold_out == "random":
        return f"{rows:,} random rows", "there is no clock"
    if schema.clock:
        return f"the latest {rows:,} rows", "new rows will be later too"
    return f"the last {rows:,} rows", "neighbouring rows may give each other away"


def _why_order(job: Job, plan: Plan) -> str:
    if job.options.shuffle is not None or job.partial:
        return _ASKED
    if plan.was_misled:
        return "the labels move with the given order"
    if plan.order is Order.GIVEN:
        return "no sign that it misleads"
    return "it suits this model's passes"


def _level(model: Model, level: Level) -> tuple[str, str]:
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
    return chosen, why


def _time_text(schema: Schema, time: float) -> str:
    if schema.clock and schema.clock.holds_times:
        return str(datetime(1970, 1, 1) + timedelta(seconds=round(time)))
    return f"{time:.15g}"


def _rate_jumps(start: StartingModel, model: Model, counts: RowCounts) -> list[dict[str, Any]]:
    """The labels whose mean in this run is far from that of the model's earlier rows."""
    schema, loss = model.schema, model.loss
    if start.earlier is None or schema.offset is not None:
        return []
    baseline = replace(loss.baseline().restore(start.earlier.learner["baseline"]), shift=0.0)
    before = loss.link(np.reshape(baseline.scale_and_offset()[1], (1, *loss.shape))).ravel()
    sample = counts.sample
    rows = sample.weighted(np.ones(len(sample.rows), bool))
    now = mean_labels(loss, rows, model.learner.baseline.negative_rate)
    if loss.has_classes:
        spread = np.sqrt(before * (1 - before))
    else:
        spread = np.nanstd(label_columns(loss, rows.labels), 0)
    noise = spread * np.sqrt(1 / counts.kept + 1 / max(start.rows, 1))
    is_far = np.abs(now - before) > (_JUMP - 1) * np.minimum(np.abs(now), np.abs(before))
    jumped = np.flatnonzero(is_far & (np.abs(now - before) > _SIGNIFICANT * noise))
    names = loss.names or schema.labels
    return [{"label": names[k], "before": float(before[k]), "now": float(now[k])} for k in jumped]


def _new_columns(job: Job, earlier: Schema) -> list[str]:
    """The log's unused columns that the model has never met."""
    met = [*earlier.layout.names, *earlier.names, *earlier.dropped, *job.options.ignored]
    known = {*map(folded, met)}
    return [x for x in job.log.unread_columns if folded(x) not in known and not is_unnamed(x)]
