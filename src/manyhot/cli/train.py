"""manyhot train"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from manyhot.cli.options import (
    Dates,
    Decimal,
    Encoding,
    Files,
    Format,
    Header,
    Json,
    Threads,
    open_log,
)
from manyhot.cli.printing import metric_text, print_json, print_table, printable, role_text
from manyhot.cli.progress_bar import progress_bar
from manyhot.errors import InputError


def _column_option(name: str, metavar: str, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel="Columns")


def _model_option(name: str, metavar: str, text: str, default: str | bool = True) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=default, rich_help_panel="Model")


def train(
    files: Files,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to save the model in.")],
    label: Annotated[
        str | None,
        _column_option("--label", "COLUMN", "The column to predict, by name or position."),
    ] = None,
    positive: Annotated[
        str | None,
        _column_option("--positive", "WORD", "The positive label, where labels are two words."),
    ] = None,
    loss: Annotated[
        str | None,
        _model_option("--loss", "NAME", "logistic, or squared to predict a number.", "logistic"),
    ] = None,
    weight: Annotated[
        str | None, _column_option("--weight", "COLUMN", "Each row's weight.")
    ] = None,
    ignore: Annotated[
        list[str] | None, _column_option("--ignore", "COLUMN", "Leave a column out.")
    ] = None,
    role: Annotated[
        list[str] | None,
        _column_option(
            "--role", "COLUMN:ROLE", "Read a column as id, integer, amount, time or weighted."
        ),
    ] = None,
    multi: Annotated[
        list[str] | None,
        _column_option("--multi", "COLUMN:SEP", "Split cells into many IDs: history:'|'."),
    ] = None,
    cross: Annotated[
        list[str] | None,
        _column_option("--cross", "A:B", "Learn each combination of these columns."),
    ] = None,
    model: Annotated[str, _model_option("--model", "NAME", "The kind of model.")] = "linear",
    l1: Annotated[
        float | None,
        _model_option("--l1", "X", "Hold a weight at zero until its gradients sum to X.", "0"),
    ] = None,
    entry: Annotated[
        str | None,
        _model_option(
            "--entry",
            "RULE",
            "When an ID earns a weight: count_filter_entry:2, probability_entry:0.1.",
            "none",
        ),
    ] = None,
    max_rows: Annotated[
        int | None, _model_option("--max-rows", "N", "Keep at most N IDs, dropping the coldest.")
    ] = None,
    seed: Annotated[
        int | None, _model_option("--seed", "N", "Seeds shuffling and probability_entry.", "0")
    ] = None,
    start_from: Annotated[
        Path | None,
        Option("--from", metavar="DIR", help="Go on from this model. It may also be --out."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that --out holds.")
    ] = False,
    shuffle: Annotated[
        bool | None, Option(help="Shuffle the rows first.", show_default="if grouped by label")
    ] = None,
    format: Format = None,
    header: Header = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    dates: Dates = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Train a model on a log."""
    from manyhot.api import training
    from manyhot.data.declared import Declared

    if model != "linear":
        raise InputError(f"--model must be linear, not {model!r}")
    declared = Declared(
        label,
        weight,
        ignore or (),
        dict(_split(text, "--role zip:id") for text in role or ()),
        dict(_split(text, "--multi history:'|'") for text in multi or ()),
        [text.split(":") for text in cross or ()],
        loss,
        positive,
    )
    given = {"l1": l1, "entry": entry, "max_rows": max_rows, "seed": seed}
    settings = {name: value for name, value in given.items() if value is not None}
    plan = training.Training(declared, settings, start_from, shuffle)
    log = open_log(files, format, header, encoding, decimal, dates, threads)
    with progress_bar() as report:
        summary = training.train(log, out, plan, overwrite=overwrite, report=report)
    if json:
        print_json(summary)
    else:
        print_summary(summary)
        print(f"\nSaved to {printable(str(out))}")


def print_summary(summary: Mapping[str, Any]) -> None:
    columns = [(summary["label"], "the label")]
    columns += [(summary["weight"], "row weights")] if summary["weight"] else []
    columns += [(column["name"], role_text(column)) for column in summary["columns"]]
    columns += [(name or "(no name)", "not used") for name in summary["unused_columns"]]
    print_table(columns, ("Column", "Read as"))
    print()
    rows = f"{summary['rows']:,} in {summary['seconds']:.1f} s"
    rows += ", shuffled" if summary["shuffled"] else ""
    rows += ", grouped by label: --shuffle may help" if summary["grouped_by_label"] else ""
    waiting = f", and {summary['waiting_ids']:,} waiting" if summary["waiting_ids"] else ""
    print_table(
        [
            ("Rows", rows),
            ("Progressive log loss", metric_text(summary["log_loss"])),
            ("Progressive AUC", metric_text(summary["auc"])),
            ("IDs admitted", f"{summary['ids']:,}{waiting}"),
            ("Non-zero weights", f"{summary['nonzero_weights']:,}"),
            ("Model memory", f"{summary['memory_bytes'] / 1e6:,.1f} MB"),
        ]
    )


def _split(text: str, example: str) -> tuple[str, str]:
    """At the last colon that is not the final character, which may be a separator."""
    name, colon, _ = text[:-1].rpartition(":")
    if not colon:
        raise InputError(f"cannot read {text!r}; write it like {example}")
    return name, text[len(name) + 1 :]
