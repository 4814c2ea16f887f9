"""One run of `manyhot train`: take the folder, find what is left to learn, learn it, and save."""

import contextlib
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from manyhot.checkpoint.locks import claimed
from manyhot.checkpoint.store import check_destination
from manyhot.data.batch import Batch
from manyhot.errors import CheckpointError, InputError
from manyhot.progress import Progress
from manyhot.training.fit import fit
from manyhot.training.job import Job
from manyhot.training.options import SaveOptions
from manyhot.training.repeats import NewFiles, new_files
from manyhot.training.resume import Checkpoints
from manyhot.training.start import StartingModel


def fit_and_save(job: Job, out: Path, saving: SaveOptions) -> dict[str, Any]:
    """`fit`, and save the model in `out`. Returns the summary.

    It first waits for any other run into `out`, so that it goes on from what that one saves.
    """
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            if job.ranks.rank == 0:
                check_destination(out, replace=True)
                stack.enter_context(claimed(out))

        job.ranks.run_on_all("the start of a training", claim, CheckpointError)
        return _run(job, out, saving)


def _run(job: Job, out: Path, saving: SaveOptions) -> dict[str, Any]:
    started = time.perf_counter()
    source = job.options.start_from
    goes_on_in_place = (
        source is not None and source.exists() and out.exists() and out.samefile(source)
    )
    overwrite = saving.overwrite or goes_on_in_place
    checkpoints = Checkpoints(job, out, saving)
    if (summary := checkpoints.finished_summary(overwrite=overwrite)) is not None:
        return summary | {"already_finished": True, "skipped_files": []}
    check_destination(out, replace=overwrite)
    checkpoints.check()

    start = StartingModel(job)
    new = _find_new_files(start, skips=start.earlier is not None and not saving.again)
    if new.places:
        job.log.keep_only(new.places)
        start.kind.start_importing()
    if not new.places or start.has_nothing_ripe:
        _carry_over(start, out, overwrite=overwrite, in_place=goes_on_in_place)
        summary = {"model": start.kind_name, "rows": 0, "total_rows": start.rows}
        return summary | {"skipped_files": new.skipped}
    checkpoints.fingerprints = new.fingerprints
    model, summary = fit(start, checkpoints)

    job.on_progress(Progress("Saving", summary["rows"]))
    if start.ripe is None:
        fingerprints = dict.fromkeys((*model.provenance.fingerprints, *new.fingerprints))
        model.provenance = replace(model.provenance, fingerprints=tuple(fingerprints))
    finished = checkpoints.finished(summary)
    nonzero_weights = model.save(out, overwrite=overwrite, finished=finished, source=source)
    checkpoints.delete()
    return summary | {
        "nonzero_weights": nonzero_weights,
        "skipped_files": new.skipped,
        "seconds": time.perf_counter() - started,
    }


def _find_new_files(start: StartingModel, *, skips: bool) -> NewFiles:
    """The first rank looks for all."""
    ranks, log = start.job.ranks, start.job.log

    def look() -> NewFiles | None:
        return (
            None if ranks.rank else new_files(log, start.provenance, start.directory, skips=skips)
        )

    return NewFiles(*ranks.run_on_all("the look at the files", look, InputError)[0])


def _carry_over(start: StartingModel, out: Path, *, overwrite: bool, in_place: bool) -> None:
    """No row is left to learn, but the next step of a job still expects its model in `out`."""
    assert start.earlier is not None
    schema = start.schema
    if in_place and (schema, start.settings) == (start.earlier.schema, start.earlier.settings):
        return
    model = start.model(schema, lambda _: Batch.empty(), None)
    model.learner.finish()
    model.provenance = start.provenance.after_training((), start.digest)
    model.save(out, overwrite=overwrite, source=start.directory)
