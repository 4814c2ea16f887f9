"""manyhot predict"""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from manyhot.cli.options import Files, Model, with_flags
from manyhot.cli.printing import print_bad_rows
from manyhot.cli.progress_bar import progress_bar
from manyhot.data.options import InputOptions, ThreadOptions
from manyhot.progress import OnProgress

if TYPE_CHECKING:
    from manyhot.data.log import Log
    from manyhot.serving.writers.formats import Writer

_STANDARD_OUTPUT = Path("-")
Out = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Where to write. Its name gives the format, such as .parquet or .csv.gz.",
        show_default="CSV on standard output",
    ),
]


@with_flags
def predict(
    model: Model,
    files: Files,
    out: Out = None,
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
    from manyhot.serving.prediction import Results

    log = Log(files, reading, machine.threads)
    results = Results(model, keep or (), explain=explain, uncertainty=uncertainty)
    with writing(out, results.columns, model, log) as (writer, on_progress):
        results.write(log, writer, on_progress)
    print_bad_rows(log)


@contextlib.contextmanager
def writing(
    out: Path | None, columns: Any, model: Path, *logs: "Log"
) -> Iterator[tuple["Writer", OnProgress]]:
    """A writer of the table in `--out`, with a progress bar. The model and logs are its sources."""
    from manyhot.serving.output import replacing
    from manyhot.serving.writers import open_writer

    out = out or _STANDARD_OUTPUT
    standard_output = contextlib.nullcontext(sys.stdout.buffer)
    with (
        standard_output if out == _STANDARD_OUTPUT else replacing(out, model, *logs) as file,
        progress_bar(hidden=file.isatty()) as on_progress,
        open_writer(file, out.name, columns) as writer,
    ):
        yield writer, on_progress
    if changed := writer.changed_cells:
        print(
            f"manyhot: {changed:,} {'cell' if changed == 1 else 'cells'} that a spreadsheet would "
            "run as a formula got a leading '; for exact text, write .parquet or .jsonl",
            file=sys.stderr,
        )
