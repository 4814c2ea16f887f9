"""One training of a recommender, from a log to a model and its summary.

A model holds its rows, so one that goes on learns them all again, with the new ones.
"""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manyhot.checkpoint.locks import claimed
from manyhot.checkpoint.store import check_destination
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.provenance import Provenance
from manyhot.progress import OnProgress, Progress
from manyhot.recommending import KIND, saved
from manyhot.recommending.columns import check_same_columns, settle_columns
from manyhot.recommending.histories import Interactions, Positives, arrange
from manyhot.recommending.learning import Learned, learn
from manyhot.recommending.model import RecommenderModel
from manyhot.recommending.options import Choices
from manyhot.recommending.reading import NO_TIME, read_rows
from manyhot.recommending.state import RecommenderState
from manyhot.training.options import SaveOptions
from manyhot.training.repeats import new_files
from manyhot.wording import Decision


@dataclass(frozen=True)
class Earlier:
    """The model that a training goes on from. `name` is what messages call it."""

    state: RecommenderState
    positives: Positives
    version: str | None
    name: str = "the model"


def fit(
    log: Log, choices: Choices, earlier: Earlier | None, on_progress: OnProgress
) -> tuple[RecommenderModel, dict[str, Any]]:
    started = time.perf_counter()
    if earlier is None:
        columns, decisions = settle_columns(log, choices)
    else:
        if earlier.state.is_export:
            raise InputError(f"{earlier.name} is an export, which cannot go on learning")
        columns, choices = earlier.state.columns, _carried_over(choices, earlier)
        columns = replace(
            columns, ignored=tuple(dict.fromkeys([*columns.ignored, *choices.ignore]))
        )
        clock = Decision(what="clock", chosen=columns.clock_name, why="as before", option="--time")
        decisions = [clock]
    rows = earlier.positives.rows() if earlier else Interactions.empty()
    earlier_rows = len(rows)
    rows, skipped = read_rows(log, columns, rows, on_progress)
    new_rows = len(rows) - earlier_rows
    untimed = int((rows.times[earlier_rows:] == NO_TIME).sum())
    positives = arrange(rows, has_clock=columns.has_clock, most_rows=choices.forget_after)
    del rows
    learned = learn(
        positives,
        has_clock=columns.has_clock,
        repeats=choices.repeats,
        seed=(choices.seed or 0) % 2**64,
        threads=log.threads,
        on_stage=lambda stage: on_progress(Progress(stage, new_rows)),
    )
    provenance = earlier.state.provenance if earlier else Provenance()
    inputs = [source.name for source in log.sources]
    state = RecommenderState(
        columns=columns,
        repeats=learned.repeats,
        given_repeats=choices.repeats,
        forget_after=choices.forget_after,
        seed=choices.seed or 0,
        held_out=learned.held_out,
        provenance=provenance.after_training(inputs, earlier.version if earlier else None),
    )
    model = RecommenderModel(state, positives, learned.tables, learned.ranker)
    return model, saved.describe(model) | {
        "rows": new_rows,
        "skipped_rows": skipped,
        "rows_without_time": untimed,
        "decisions": [*decisions, _repeats_decision(learned, choices)],
        "seconds": time.perf_counter() - started,
    }


def fit_and_save(
    log: Log,
    choices: Choices,
    source: Path | None,
    out: Path,
    saving: SaveOptions,
    on_progress: OnProgress,
) -> dict[str, Any]:
    """`fit`, and save the model in `out`. Returns the summary.

    It first waits for any other run into `out`, so that it goes on from what that one saves.
    """
    check_destination(out, replace=True)
    with claimed(out):
        in_place = source is not None and source.exists() and out.exists() and out.samefile(source)
        check_destination(out, replace=saving.overwrite or in_place)
        earlier = None
        if source:
            earlier = Earlier(*saved.load_positives(source), f"the model in {source}")
        learned = earlier.state.provenance if earlier else Provenance()
        new = new_files(log, learned, source, skips=earlier is not None and not saving.again)
        log.keep_only(new.places)
        if earlier and in_place and not new.places and _changes_nothing(choices, earlier):
            return {"model": KIND, "rows": 0, "skipped_files": new.skipped}
        model, summary = fit(log, choices, earlier, on_progress)
        on_progress(Progress("Saving", summary["rows"]))
        fingerprints = tuple(dict.fromkeys((*learned.fingerprints, *new.fingerprints)))
        provenance = replace(model.state.provenance, fingerprints=fingerprints)
        model = replace(model, state=replace(model.state, provenance=provenance))
        saved.save(model, out, overwrite=saving.overwrite or in_place, source=source)
    return summary | {"skipped_files": new.skipped}


def _carried_over(choices: Choices, earlier: Earlier) -> Choices:
    """The choices that were made, over those of the earlier model."""
    state = earlier.state
    check_same_columns(state.columns, choices, earlier.name)
    kept = {name: x for name, x in state.choices.items() if getattr(choices, name) is None}
    return replace(choices, **kept)


def _changes_nothing(choices: Choices, earlier: Earlier) -> bool:
    return _carried_over(choices, earlier) == replace(choices, **earlier.state.choices)


def _repeats_decision(learned: Learned, choices: Choices) -> Decision:
    found = f"{learned.repeated_share:.0%} of the held-out items are a user's own"
    return Decision(
        what="repeats",
        chosen="yes" if learned.repeats else "no",
        why=found if choices.repeats is None else "as asked",
        option="--no-repeats" if learned.repeats else "--repeats",
    )
