"""manyhot predict"""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from manyhot.cli.options import Files, Model, with_flags
from manyhot.cli.printing import print_bad_rows, print_changed_cells
from manyhot.cli.progress_bar import progress_bar
from manyhot.data.options import InputOptions, ThreadOptions

_STANDARD_OUTPUT = Path("-")


@with_flags
def predict(
    model: Model,
    files: Files,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Where to write. Its name gives the format, such as .parquet or .csv.gz.",
            show_default="CSV on standard output",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Copy a column to the output; repeat for more."),
    ] = None,
    explain: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Add the N columns that move each prediction most."),
    ] = None,
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Add the standard deviation of a linear model's logit.")
    ] = False,
    *,
    reading: InputOptions,
    machine: ThreadOptions,
) -> None:
    """Write each row's prediction, in the order of the input."""
    from manyhot.data.log import Log
    from manyhot.serving import prediction
    from manyhot.serving.output import replacing

    log = Log(files, reading, machine.threads)
    results = prediction.Results(model, keep or (), explain=explain, uncertainty=uncertainty)
    out = out or _STANDARD_OUTPUT
    standard_output = contextlib.nullcontext(sys.stdout.buffer)
    with (
        standard_output if out == _STANDARD_OUTPUT else replacing(out, log, model) as file,
        progress_bar(hidden=file.isatty()) as on_progress,
    ):
        changed = prediction.predict(results, log, file, out.name, on_progress)
    print_bad_rows(log)
    print_changed_cells(changed)
