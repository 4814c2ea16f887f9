"""manyhot eval"""

from manyhot.cli.options import (
    Dates,
    Decimal,
    Encoding,
    Files,
    Format,
    Header,
    Json,
    Model,
    Threads,
    open_log,
)
from manyhot.cli.printing import metric_text, print_json, print_table
from manyhot.cli.progress_bar import progress_bar


def evaluate(
    model: Model,
    files: Files,
    format: Format = None,
    header: Header = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    dates: Dates = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Measure a model on labelled rows."""
    from manyhot.api import scoring

    with progress_bar() as report:
        result = scoring.evaluate(
            model, open_log(files, format, header, encoding, decimal, dates, threads), report
        )
    if json:
        print_json(result)
    else:
        metrics = [
            ("Log loss", metric_text(result["log_loss"])),
            ("AUC", metric_text(result["auc"])),
        ]
        print_table([("Rows", f"{result['rows']:,}"), *metrics])
