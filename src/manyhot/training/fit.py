"""Train a model from a log, in memory or into a folder."""

import time
from pathlib import Path
from typing import Any

from manyhot.checkpoint.store import check_destination
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.model import Model, load_trained
from manyhot.progress import Progress, Report, ignore_progress
from manyhot.training.options import Training
from manyhot.training.resume import Checkpoints
from manyhot.training.rows import Feed, Split
from manyhot.training.start import Origin
from manyhot.training.trainer import REFIT, STREAM, Run, RunState

__all__ = ["Model", "Training", "fit", "load_trained", "train"]


def train(
    log: Log,
    out: Path,
    training: Training,
    *,
    overwrite: bool = False,
    report: Report = ignore_progress,
    checkpoint_every: int | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """`fit`, and save the model in `out`. Returns the summary."""
    started = time.perf_counter()
    start = training.start_from
    replace = overwrite or (
        start is not None and start.exists() and out.exists() and out.samefile(start)
    )
    logs = [log] if training.valid is None else [log, training.valid]
    if training.ranks.size > 1 and any(log.is_stream for log in logs):
        raise InputError("several ranks cannot share a stream; name files")
    checkpoints = Checkpoints(log, out, training, checkpoint_every, resume=resume)
    if (summary := checkpoints.finished(overwrite=replace)) is not None:
        return summary | {"already_finished": True}
    check_destination(out, replace=replace)
    checkpoints.check(overwrite=overwrite)

    model, summary = fit(log, training, report, checkpoints=checkpoints)
    report(Progress("Saving", summary["rows"]))
    run = {"command": checkpoints.command, "summary": summary}
    nonzero_weights = model.save(out, overwrite=replace, run=run)
    checkpoints.delete()
    return summary | {"nonzero_weights": nonzero_weights, "seconds": time.perf_counter() - started}


def fit(
    log: Log,
    training: Training,
    report: Report = ignore_progress,
    start: Model | None = None,
    *,
    checkpoints: Checkpoints | None = None,
) -> tuple[Model, dict[str, Any]]:
    """Train in memory. `start` is used up: go on with the model that is returned.

    The summary's losses are progressive: in the first pass, each row is scored and then learned.
    """
    origin = Origin(log, training, start)
    saving = {"save": checkpoints.save, "save_every": checkpoints.every} if checkpoints else {}
    run = Run(origin, training, report, overlap=log.threads > 1, **saving)  # type: ignore[arg-type]
    resumed = checkpoints.load() if checkpoints else None
    feed, split, alone = Feed(log, training, origin), None, training.ranks.size == 1

    validates = training.valid is not None or training.hold_out_for(origin.kind) is not None
    one_pass = not validates and training.epochs in (None, 1)
    shuffle = training.shuffle
    if shuffle is None and (
        training.partial or not one_pass or origin.kind != "linear" or origin.in_memory
    ):
        shuffle = not training.partial
    # Ranks must know how many rows each has, so they never learn straight from the log.
    if alone and one_pass and not shuffle and (resumed is None or resumed.place.stage == STREAM):
        run.stream(feed, resumed)
        feed.check_both_labels()
        if shuffle is None and feed.order.is_grouped and not log.is_stream:
            del run.state  # Two tables at once would double the peak memory.
            shuffle, resumed, feed = True, None, Feed(log, training, origin)
    elif shuffle is None:
        shuffle = True
    if shuffle or not one_pass or not alone:
        split = Split(feed, training, origin, report, shuffle=bool(shuffle))
    if feed.order.is_sorted and not shuffle and not training.partial:
        raise InputError(
            f"the rows of {log.name} are sorted or grouped by label, which would ruin the model; "
            "pass --shuffle, which goes through temporary files"
        )
    if split is not None:
        crosses = origin.kind != "linear" if training.auto_cross is None else training.auto_cross
        if crosses and origin.is_new and split.valid_rows:
            split.add_crosses()
        run.search(split, resumed)

    model = run.state.model
    model.learner.finish()
    model.rows, model.curve = origin.rows + feed.rows, run.state.curve.points
    return model, _summary(run.state, feed, split, shuffled=bool(shuffle))


def _summary(state: RunState, feed: Feed, split: Split | None, *, shuffled: bool) -> dict[str, Any]:
    model, place, valid = state.model, state.place, None
    if split is not None and split.valid_rows:
        refit = None if not place.done else "anew" if place.stage == REFIT else "on top"
        valid = {"rows": split.valid_rows, "hold_out": split.hold_out, "refit": refit}
    return {
        "model": model.kind,
        "rows": feed.rows,
        "skipped_rows": feed.skipped,
        "thinned_rows": feed.rows - feed.skipped - feed.kept,
        "total_rows": model.rows,
        **state.curve.progressive.summary(),
        "epochs": 1 if split is None else place.best_at // split.training_rows,
        "valid": valid and valid | place.best_metrics,
        **model.learner.sizes(),
        "ranks": model.learner.ranks.size,
        "shuffled": shuffled,
        "grouped_by_label": feed.order.is_grouped and not shuffled,
        "label": model.schema.label,
        "weight": model.schema.weight,
        "settings": vars(model.learner.settings),
        "columns": model.schema.describe(),
        "unused_columns": feed.log.unread_columns,
    }
