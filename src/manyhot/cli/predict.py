"""manyhot predict"""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from manyhot.cli.options import (
    Dates,
    Decimal,
    Encoding,
    Files,
    Format,
    Header,
    Model,
    Threads,
    open_log,
)
from manyhot.cli.progress_bar import progress_bar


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
    format: Format = None,
    header: Header = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    dates: Dates = None,
    threads: Threads = None,
) -> None:
    """Write each row's prediction as CSV, in the order of the input."""
    from manyhot.serving import prediction
    from manyhot.serving.output import replacing

    log = open_log(files, format, header, encoding, decimal, dates, threads)
    to_file = out is not None and str(out) != "-"
    with (
        replacing(out, log, model)
        if out and to_file
        else contextlib.nullcontext(sys.stdout.buffer) as file,
        progress_bar(hidden=file.isatty()) as report,
    ):
        prediction.predict(model, log, file, keep or (), report)
