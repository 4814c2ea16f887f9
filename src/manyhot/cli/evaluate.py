"""manyhot eval"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from manyhot.cli import options
from manyhot.cli.printing import print_json, print_table
from manyhot.cli.progress_bar import progress_bar
from manyhot.wording import METRIC_TITLES, metric_text

_SLICES_SHOWN = 50


def evaluate(
    model: options.Model,
    files: options.Files,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Add the AUC within groups, such as users.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Add metrics for each value of a column.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="DIR", help="Compare with another model on the same rows.")
    ] = None,
    format: options.Format = None,
    header: options.Header = None,
    encoding: options.Encoding = "utf-8",
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Measure a model on labelled rows."""
    from manyhot.evaluation import evaluate as evaluation

    log = options.open_log(files, format, header, encoding, decimal, dates, threads)
    with progress_bar() as report:
        result = evaluation.evaluate(model, log, report, group=group, by=by, against=against)
    if json:
        print_json(result)
        return
    skipped = result["skipped_rows"]
    rows = f"{result['rows']:,}" + (f", {skipped:,} with weight 0 or no label" if skipped else "")
    metrics = [(title, metric_text(result[n])) for n, title in METRIC_TITLES.items() if n in result]
    print_table([("Rows", rows), *metrics])
    unseen = [(name, share) for name, share in (result["unseen"] or {}).items() if share]
    if unseen:
        print()
        shares = [(name, f"{share:.2%}") for name, share in unseen]
        print_table(shares, ("Column", "Unseen IDs"), numbers_from=1)
    if by is not None:
        _print_slices(by, result["slices"])
    if against is not None:
        _print_comparison(result, result["against"])


def _print_slices(column: str, slices: list[dict[str, Any]]) -> None:
    names = [name for name in METRIC_TITLES if name in slices[0]]
    rows = [
        (one["value"] or "(empty)", f"{one['rows']:,}", *(metric_text(one[name]) for name in names))
        for one in slices[:_SLICES_SHOWN]
    ]
    print()
    print_table(rows, (column, "Rows", *map(METRIC_TITLES.__getitem__, names)), numbers_from=1)
    if len(slices) > _SLICES_SHOWN:
        print(f"and {len(slices) - _SLICES_SHOWN:,} smaller slices, which --json lists")


def _print_comparison(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    rows = [
        (title, metric_text(ours[name]), metric_text(theirs[name]))
        for name, title in METRIC_TITLES.items()
        if name in theirs
    ]
    print()
    print_table(rows, ("", "This model", "The other"), numbers_from=1)
    loss = "log loss" if "log_loss" in theirs else "mean squared error"
    line = f"Difference in {loss}: {theirs['difference']:+.4g}"
    if theirs["interval"]:
        low, high = theirs["interval"]
        verdict = "This model is better" if high < 0 else "The other is better"
        verdict = "These rows cannot tell them apart" if low <= 0 <= high else verdict
        line += f", 95% interval {low:+.4g} to {high:+.4g}. {verdict}."
    print(line)
