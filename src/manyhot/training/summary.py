"""What a finished training tells its user."""

from dataclasses import dataclass
from typing import Any

from manyhot.training.decisions import decisions
from manyhot.training.job import Job
from manyhot.training.level import Level
from manyhot.training.plan import Order, Plan
from manyhot.training.position import REFIT, TrainingState
from manyhot.training.rows.cached import CachedRows
from manyhot.training.rows.reading import RowCounts
from manyhot.training.start import StartingModel


@dataclass(frozen=True)
class Outcome:
    """A log that has been learned, by the `plan` that held in the end."""

    state: TrainingState
    plan: Plan
    counts: RowCounts
    cached: CachedRows | None


def summarise(
    job: Job, start: StartingModel, outcome: Outcome, level: Level | None
) -> dict[str, Any]:
    """Its losses are progressive: in the first pass, each row is scored and then learned."""
    state, counts, cached = outcome.state, outcome.counts, outcome.cached
    model, position = state.model, state.position
    held_out = cached.held_out if cached else 0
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
        "decisions": [*decisions(job, start, model, outcome.plan, counts, held_out, level)],
        **model.schema.describe_targets(),
        "settings": model.learner.setup.settings.to_saved(),
        "columns": model.schema.describe(),
        "unused_columns": list(job.log.unread_columns),
    }


def _validation(state: TrainingState, rows: int) -> dict[str, Any]:
    position = state.position
    refit = None
    if position.done:
        refit = "anew" if position.stage == REFIT else "on top"
    return {"rows": rows, "hold_out": position.hold_out, "refit": refit, **position.best_metrics}
