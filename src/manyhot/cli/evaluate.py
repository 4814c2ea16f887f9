"""manyhot eval"""

from manyhot.cli.options import Decimal, Encoding, Files, Json, Model, Threads, open_log
from manyhot.cli.printing import metric_text, print_json, print_table
from manyhot.cli.progress_bar import progress_bar


def evaluate(
    model: Model,
    files: Files,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Measure a model on labelled rows."""
    from manyhot.api import scoring

    with progress_bar() as report:
        result = scoring.evaluate(model, open_log(files, encoding, decimal, threads), report)
    if json:
        print_json(result)
    else:
        metrics = [
            ("Log loss", metric_text(result["log_loss"])),
            ("AUC", metric_text(result["auc"])),
        ]
        print_table([("Rows", f"{result['rows']:,}"), *metrics])
