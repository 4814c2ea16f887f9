"""manyhot recommend, and how the other commands train and show a recommender."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from manyhot.cli.options import Model, with_flags
from manyhot.cli.predict import Out, writing
from manyhot.cli.printing import print_bad_rows, print_json, print_skipped_files, print_table
from manyhot.cli.progress_bar import progress_bar
from manyhot.cli.train_summary import print_decisions
from manyhot.data.options import InputOptions, ThreadOptions
from manyhot.errors import InputError
from manyhot.options import declared_options
from manyhot.recommending import holds_recommender
from manyhot.recommending.options import USUAL_LENGTH, Choices, RecommendOptions
from manyhot.training.options import SaveOptions, TrainOptions
from manyhot.wording import metric_text, origin_facts, printable, size_text

if TYPE_CHECKING:
    from manyhot.data.log import Log

# The options of `manyhot train` that a recommender takes: into its `Choices`, and besides.
_CHOICES = ("time", "forget_after", "seed", "ignore", "multi")
_OTHER_OPTIONS = ("threads", "start_from", "overwrite", "again")


@with_flags
def recommend(
    model: Model,
    histories: Annotated[
        list[str] | None,
        Argument(metavar="HISTORIES", help="Logs of the users to list for. Default: all it knows."),
    ] = None,
    top: Annotated[int, Option(metavar="K", min=1, help="The length of a list.")] = USUAL_LENGTH,
    out: Out = None,
    among: Annotated[
        str | None, Option(metavar="FILE", help="List only the items in this table's item column.")
    ] = None,
    without: Annotated[
        str | None, Option(metavar="FILE", help="List none of the items in this table.")
    ] = None,
    repeats: Annotated[
        bool | None,
        Option(help="Whether a user's own items may return.", show_default="as in training"),
    ] = None,
    explain: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Add the N items of the history that led to each item."),
    ] = None,
    *,
    reading: InputOptions,
    machine: ThreadOptions,
) -> None:
    """Write a list of items for each user."""
    from manyhot.data.log import Log
    from manyhot.recommending import saved
    from manyhot.recommending.model import Asked
    from manyhot.recommending.reading import read_histories, read_items
    from manyhot.serving.lists import list_columns, write_lists

    loaded = saved.load(model)
    columns = loaded.state.columns
    log = Log(histories or [], reading, machine.threads)
    if not histories and not len(loaded.positives.users):
        raise InputError(f"{model} was exported without histories; name a log of them")
    allowed, barred = (Log([path] if path else [], reading, 1) for path in (among, without))
    allowed_items, barred_items = (read_items(table, columns.item) for table in (allowed, barred))
    rules = loaded.rules(repeats, allowed_items if among else None, barred_items)
    _note_unknown(len(allowed_items) - len(rules.among), allowed)
    _note_unknown(len(barred_items) - len(rules.without), barred)
    given = None
    if histories:
        with progress_bar() as on_progress:
            users, own, unknown = read_histories(log, columns, loaded.positives.items, on_progress)
        given = users, own
        print_bad_rows(log)
        _note_unknown(unknown, log)
    asked = Asked(top, rules, explain or 0)
    with writing(out, list_columns(asked), model, log, allowed, barred) as (writer, on_progress):
        write_lists(loaded, given, asked, writer, log.threads, on_progress)


def _note_unknown(count: int, log: "Log") -> None:
    if count:
        note = f"passed over {count:,} row{'s' * (count > 1)} of {log.name}"
        print(f"manyhot: {printable(note)}, with items that the model lacks", file=sys.stderr)


def trains_recommender(asked: RecommendOptions, options: TrainOptions) -> bool:
    source = options.start_from
    return asked != RecommendOptions() or (source is not None and holds_recommender(source))


def train_recommender(
    files: list[str],
    out: Path,
    asked: RecommendOptions,
    options: TrainOptions,
    saving: SaveOptions,
    reading: InputOptions,
    valid: list[str] | None,
    *,
    json: bool,
) -> None:
    from manyhot.data.log import Log
    from manyhot.recommending import run

    flags = [*_flags_of_others(options), *_flags_of_others(saving)]
    if valid:
        flags.append("--valid")
    if flags:
        raise InputError(f"{flags[0]} is for a model of labels, and a recommender has none")
    log = Log(files, reading, options.threads)
    shared = {name: getattr(options, name) for name in _CHOICES}
    choices = Choices(item=asked.recommend, user=asked.user, repeats=asked.repeats, **shared)
    with progress_bar() as on_progress:
        summary = run.fit_and_save(log, choices, options.start_from, out, saving, on_progress)
    print_bad_rows(log)
    print_skipped_files(summary["skipped_files"])
    if json:
        print_json(summary | {"bad_rows": log.bad_rows.count})
    elif "decisions" not in summary:
        print(f"Nothing new to learn: {printable(str(out))} holds the model")
    else:
        facts = [("Rows", f"{summary['rows']:,} in {summary['seconds']:.1f} s")]
        if skipped := summary["skipped_rows"]:
            facts.append(("Rows skipped", f"{skipped:,}, with no user or no item"))
        if untimed := summary["rows_without_time"]:
            facts.append(("Rows with no time", f"{untimed:,}, taken as the oldest"))
        print_table([*facts, *_contents(summary)])
        print()
        print_decisions(summary["decisions"])
        _print_held_out(summary["held_out"])
        print(f"\nSaved to {printable(str(out))}")


def print_recommender(found: Mapping[str, Any]) -> None:
    """What `manyhot inspect` shows of one."""
    kind = found["model"] + (", exported" if found["export"] else "")
    clock, repeats = found["time"] or "none", "yes" if found["repeats"] else "no"
    facts = [("Model", kind), *origin_facts(found), *_contents(found)]
    print_table([*facts, ("Clock", clock), ("Repeats", repeats)])
    _print_held_out(found["held_out"])


def _flags_of_others(options: Any) -> Iterator[str]:
    """The flags that were given, and mean nothing to a recommender."""
    defaults = {declared.name: declared.default for declared in fields(options)}
    for name, flag, _ in declared_options(options):
        if name not in (*_CHOICES, *_OTHER_OPTIONS) and getattr(options, name) != defaults[name]:
            yield flag


def _contents(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    bound = f", of at most {found['forget_after']:,}" if found["forget_after"] else ""
    return [
        ("Users", f"{found['users']:,}, from {found['user']}"),
        ("Items", f"{found['items']:,}, from {found['item']}"),
        ("Rows held", f"{found['total_rows']:,}{bound}"),
        ("Size", size_text(found["bytes"])),
    ]


def _print_held_out(figures: Mapping[str, Any] | None) -> None:
    if figures is None:
        print("\nToo few users have several rows to measure the lists.")
        return
    rows = "the last basket" if figures["hold_out"] == "time" else "a fifth of the rows"
    print(f"\nWith {rows} of {figures['users']:,} users held out:")
    print_list_figures(figures)


def print_list_figures(figures: Mapping[str, Any]) -> None:
    rivals = {"Popularity": figures["popularity"], "The other": figures.get("against")}
    columns = {"This model": figures} | {title: own for title, own in rivals.items() if own}
    rows = [
        (f"{title} at {figures['at']}", *(metric_text(own[name]) for own in columns.values()))
        for name, title in (("recall", "Recall"), ("ndcg", "NDCG"))
    ]
    rows.append(("Items in some list", *(f"{own['coverage']:.1%}" for own in columns.values())))
    print_table(rows, ("", *columns), numbers_from=1)
