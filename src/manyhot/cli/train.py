"""manyhot train"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from manyhot.cli.options import Files, Json, with_flags
from manyhot.cli.printing import print_bad_rows, print_json, print_skipped_files
from manyhot.cli.progress_bar import progress_bar
from manyhot.cli.recommend import train_recommender, trains_recommender
from manyhot.cli.train_summary import print_summary
from manyhot.data.options import InputOptions
from manyhot.errors import InputError
from manyhot.recommending.options import RecommendOptions
from manyhot.training.options import SaveOptions, TrainOptions
from manyhot.wording import printable

_Valid = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Stop early by the loss on this log.", rich_help_panel="Passes"),
]


@with_flags
def train(
    files: Files,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to save the model in.")],
    options: TrainOptions,
    recommending: RecommendOptions,
    saving: SaveOptions,
    reading: InputOptions,
    valid: _Valid = None,
    json: Json = False,
) -> None:
    """Train a model on a log."""
    if trains_recommender(recommending, options):
        train_recommender(files, out, recommending, options, saving, reading, valid, json=json)
        return
    from manyhot.data.log import Log
    from manyhot.models.precompile import precompiling
    from manyhot.training.job import Job, launched_ranks
    from manyhot.training.run import fit_and_save

    if "-" in files and "-" in (valid or ()):
        raise InputError("standard input can be read only once, but - is named twice")
    log = Log(files, reading, options.threads)
    valid_log = Log(valid, reading, options.threads) if valid else None
    with launched_ranks() as ranks, progress_bar(hidden=ranks.rank > 0) as on_progress:
        job = Job(log, options, valid_log, ranks=ranks, on_progress=on_progress)
        with precompiling(log.threads if ranks.size == 1 else 1):
            summary = fit_and_save(job, out, saving)
    if ranks.rank > 0:
        return
    for read in job.logs:
        print_bad_rows(read)
    print_skipped_files(summary["skipped_files"])
    if summary.get("worse_than_constant"):
        print("manyhot: the model is clearly worse than a constant; do not use it", file=sys.stderr)
    if json:
        print_json(summary | {"bad_rows": log.bad_rows.count})
    elif summary.get("already_finished"):
        print(f"Nothing to resume: {printable(str(out))} holds the finished model")
    elif not summary["rows"]:
        print(f"Nothing new to learn: {printable(str(out))} holds the model")
    else:
        print_summary(summary)
        print(f"\nSaved to {printable(str(out))}")
