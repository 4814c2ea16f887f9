"""manyhot train"""

from dataclasses import replace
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
from manyhot.cli.printing import print_json
from manyhot.cli.progress_bar import progress_bar
from manyhot.cli.train_summary import print_summary
from manyhot.errors import InputError
from manyhot.wording import printable


def _column_option(name: str, metavar: str, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel="Columns")


def _model_option(name: str, metavar: str, text: str, default: str | bool = True) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=default, rich_help_panel="Model")


def _pass_option(name: str, metavar: str | None, text: str, default: str | bool = True) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=default, rich_help_panel="Passes")


def _long_option(name: str, metavar: str | None, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel="Long runs")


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
        _column_option(
            "--cross",
            "A:B",
            "Learn each combination of these columns. auto keeps the pairs that improve "
            "validation, as deep models do unless given none.",
        ),
    ] = None,
    model: Annotated[
        str | None, _model_option("--model", "NAME", "linear, fm, deepfm, dcn or din.", "linear")
    ] = None,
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
        int | None, _model_option("--seed", "N", "Seeds every random choice.", "0")
    ] = None,
    dim: Annotated[
        int | None, _model_option("--dim", "N", "The width of a deep model's embeddings.", "8")
    ] = None,
    hashed_weights: Annotated[
        int | None,
        _model_option("--hashed-weights", "N", "Give a deep model N shared weights, not tables."),
    ] = None,
    history: Annotated[
        str | None, _model_option("--history", "COLUMN", "The list that din attends over.", "found")
    ] = None,
    item: Annotated[
        str | None, _model_option("--item", "COLUMN", "The candidate that din matches.", "found")
    ] = None,
    device: Annotated[
        str, _model_option("--device", "NAME", "Train a deep model on cpu or cuda.")
    ] = "cpu",
    start_from: Annotated[
        Path | None,
        Option("--from", metavar="DIR", help="Go on from this model. It may also be --out."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that --out holds.")
    ] = False,
    epochs: Annotated[
        int | None,
        _pass_option(
            "--epochs", "N", "At most N passes.", "1 for linear; else until validation stops"
        ),
    ] = None,
    valid: Annotated[
        list[str] | None, _pass_option("--valid", "FILE", "Stop early by the loss on this log.")
    ] = None,
    hold_out: Annotated[
        str | None,
        _pass_option(
            "--hold-out",
            "HOW",
            "Or by rows held out: random, time, time:COLUMN, group:COLUMN or none.",
            "random, for more than one pass",
        ),
    ] = None,
    refit: Annotated[
        bool, _pass_option("--refit/--no-refit", None, "Learn the held-out rows too, in the end.")
    ] = True,
    shuffle: Annotated[
        bool | None,
        _pass_option(
            "--shuffle/--no-shuffle",
            None,
            "Shuffle the rows.",
            "yes; for one linear pass, if grouped by label",
        ),
    ] = None,
    checkpoint_every: Annotated[
        int | None,
        _long_option("--checkpoint-every", "N", "Save the work so far after every N rows."),
    ] = None,
    resume: Annotated[
        bool, _long_option("--resume", None, "Go on from this command's last checkpoint.")
    ] = False,
    negative_rate: Annotated[
        float, _long_option("--negative-rate", "R", "Learn from this share of the negatives.")
    ] = 1.0,
    sampled_at: Annotated[
        float, _long_option("--sampled-at", "R", "The log holds only this share of the negatives.")
    ] = 1.0,
    forget_after: Annotated[
        int | None, _long_option("--forget-after", "N", "Drop IDs that the last N rows lack.")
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
    from manyhot.data.features.declared import Declared
    from manyhot.training import fit as training
    from manyhot.training.launch import launched_ranks

    searches = {"auto", "none"}.intersection(cross or ())
    if len(searches) > 1:
        raise InputError("--cross auto and --cross none contradict each other")
    declared = Declared(
        label,
        weight,
        ignore or (),
        dict(_split(text, "--role zip:id") for text in role or ()),
        dict(_split(text, "--multi history:'|'") for text in multi or ()),
        [text.split(":") for text in cross or () if text not in searches],
        loss,
        positive,
    )
    given: dict[str, Any] = {"l1": l1, "entry": entry, "max_rows": max_rows, "seed": seed}
    given |= {"dim": dim, "hashed_weights": hashed_weights, "history": history, "item": item}
    given |= {"forget_after": forget_after}
    reading = format, header, encoding, decimal, dates, threads
    if "-" in files and "-" in (valid or ()):
        raise InputError("standard input can be read only once, but - is named twice")
    plan = training.Training(
        declared,
        {name: value for name, value in given.items() if value is not None},
        start_from,
        shuffle=shuffle,
        model=model,
        epochs=epochs,
        valid=open_log(valid, *reading) if valid else None,
        hold_out=hold_out,
        refit=refit,
        auto_cross="auto" in searches if searches else None,
        negative_rate=negative_rate,
        sampled_at=sampled_at,
        device=device,
    )
    log = open_log(files, *reading)
    with launched_ranks() as ranks, progress_bar(hidden=ranks.rank > 0) as report:
        summary = training.train(
            log,
            out,
            replace(plan, ranks=ranks),
            overwrite=overwrite,
            report=report,
            checkpoint_every=checkpoint_every,
            resume=resume,
        )
    if ranks.rank > 0:
        return
    if json:
        print_json(summary)
    elif summary.get("already_finished"):
        print(f"Nothing to resume: {printable(str(out))} holds the finished model")
    else:
        print_summary(summary)
        print(f"\nSaved to {printable(str(out))}")


def _split(text: str, example: str) -> tuple[str, str]:
    """At the last colon that is not the final character, which may be a separator."""
    name, colon, _ = text[:-1].rpartition(":")
    if not colon:
        raise InputError(f"cannot read {text!r}; write it like {example}")
    return name, text[len(name) + 1 :]
