"""manyhot predict"""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from manyhot.cli.options import Files, Model, with_flags
from manyhot.cli.progress_bar import progress_bar
from manyhot.data.options import InputOptions, ThreadOptions


@with_flags
def predict(
    model: Model,
    files: Files,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write.", show_default="standard output")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Copy a column to the output; repeat for more."),
    ] = None,
    *,
    reading: InputOptions,
    machine: ThreadOptions,
) -> None:
    """Write each row's prediction as CSV, in the order of the input."""
    from manyhot.data.log import Log
    from manyhot.serving import prediction
    from manyhot.serving.output import replacing

    log = Log(files, reading, machine.threads)
    to_file = out is not None and str(out) != "-"
    with (
        replacing(out, log, model)
        if out and to_file
        else contextlib.nullcontext(sys.stdout.buffer) as file,
        progress_bar(hidden=file.isatty()) as on_progress,
    ):
        prediction.predict(model, log, file, keep or (), on_progress)
