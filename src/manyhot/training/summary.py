"""What a finished training tells its user."""

from typing import Any

from manyhot.training.job import Job
from manyhot.training.position import REFIT, TrainingState
from manyhot.training.rows.cached import CachedRows
from manyhot.training.rows.reading import RowCounts


def summarise(
    job: Job, state: TrainingState, counts: RowCounts, cached: CachedRows | None
) -> dict[str, Any]:
    """Its losses are progressive: in the first pass, each row is scored and then learned."""
    model, position = state.model, state.position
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
        "shuffled": position.shuffled,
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
