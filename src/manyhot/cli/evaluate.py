"""manyhot eval"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from manyhot.cli.options import Files, Json, Model, with_flags
from manyhot.cli.printing import print_bad_rows, print_json, print_table
from manyhot.cli.progress_bar import progress_bar
from manyhot.data.options import InputOptions, ThreadOptions
from manyhot.errors import InputError
from manyhot.wording import metric_text, printable

_SLICES_SHOWN = 50
_WORSE = 3  # the exit status


@with_flags
def evaluate(
    model: Model,
    files: Files,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Add the AUC within groups, such as users.")
    ] = None,
    at: Annotated[
        int | None,
        Option(metavar="K", min=1, help="Add NDCG and MRR over the K best rows of each group."),
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Add metrics for each value of a column.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="DIR", help="Compare with another model on the same rows.")
    ] = None,
    fail_if_worse: Annotated[
        bool,
        Option("--fail-if-worse", help="Exit with status 3 if clearly worse than --against."),
    ] = False,
    *,
    reading: InputOptions,
    machine: ThreadOptions,
    json: Json = False,
) -> None:
    """Measure a model on labelled rows."""
    from manyhot.data.log import Log
    from manyhot.evaluation import evaluate as evaluation

    if fail_if_worse and against is None:
        raise InputError("--fail-if-worse needs a model to compare with; pass --against DIR")
    log = Log(files, reading, machine.threads)
    with progress_bar() as on_progress:
        result = evaluation.evaluate(
            model, log, on_progress, group=group, at=at, by=by, against=against
        )
    print_bad_rows(log)
    result["bad_rows"] = log.bad_rows.count
    if fail_if_worse and not any(x["interval"] for x in _by_label(result["against"]).values()):
        raise InputError("--fail-if-worse cannot judge by a single row or group")
    if json:
        print_json(result)
    else:
        _print_result(result, at, by)
    if fail_if_worse and result["against"]["clearly_worse"]:
        print(printable(f"manyhot: {model} is clearly worse than {against}"), file=sys.stderr)
        raise Exit(_WORSE)


def _by_label(figures: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
    by_label: Mapping[str, Mapping[str, Any]] = figures.get("labels", {"": figures})
    return by_label


def _print_result(result: Mapping[str, Any], at: int | None, by: str | None) -> None:
    from manyhot.evaluation.classes import CLASS_TITLES, MEAN_TITLES
    from manyhot.models.losses import LOSSES

    skipped = result["skipped_rows"]
    rows = f"{result['rows']:,}" + (f", {skipped:,} with weight 0 or no label" if skipped else "")
    loss = LOSSES[result["loss"]]
    titles = {**loss.metric_titles, **MEAN_TITLES, "group_auc": "Group AUC"}
    titles |= {"ndcg": f"NDCG at {at}", "mrr": f"MRR at {at}"}
    by_label = _by_label(result)
    first = next(iter(by_label.values()))
    metrics = [
        (title, *(metric_text(figures[name]) for figures in by_label.values()))
        for name, title in titles.items()
        if name in first
    ]
    if "labels" in result:
        print(f"Rows  {rows}\n")
        print_table(metrics, ("", *by_label), numbers_from=1)
    else:
        print_table([("Rows", rows), *metrics])
    if "classes" in result:
        classes = [{"value": name, **own} for name, own in result["classes"].items()]
        _print_slices("Class", classes, CLASS_TITLES)
    unseen = [(name, share) for name, share in (result["unseen"] or {}).items() if share]
    if unseen:
        print()
        shares = [(name, f"{share:.2%}") for name, share in unseen]
        print_table(shares, ("Column", "Unseen IDs"), numbers_from=1)
    if by is not None:
        for label, figures in by_label.items():
            _print_slices(f"{by}, for {label}" if label else by, figures["slices"], titles)
    if "against" in result:
        for label, theirs in _by_label(result["against"]).items():
            _print_comparison(label, by_label[label], theirs, titles, loss.title)


def _print_slices(column: str, slices: list[dict[str, Any]], titles: Mapping[str, str]) -> None:
    names = [name for name in titles if name in slices[0]]
    rows = [
        (one["value"] or "(empty)", f"{one['rows']:,}", *(metric_text(one[name]) for name in names))
        for one in slices[:_SLICES_SHOWN]
    ]
    print()
    print_table(rows, (column, "Rows", *map(titles.__getitem__, names)), numbers_from=1)
    if len(slices) > _SLICES_SHOWN:
        print(f"and {len(slices) - _SLICES_SHOWN:,} smaller ones, which --json lists")


def _print_comparison(
    label: str,
    ours: Mapping[str, Any],
    theirs: Mapping[str, Any],
    titles: Mapping[str, str],
    loss: str,
) -> None:
    rows = [
        (title, metric_text(ours[name]), metric_text(theirs[name]))
        for name, title in titles.items()
        if name in theirs
    ]
    print()
    print_table(rows, (label, "This model", "The other"), numbers_from=1)
    if theirs["difference"] is None:
        return
    line = f"Difference in {loss.lower()}: {theirs['difference']:+.4g}"
    if theirs["interval"]:
        low, high = theirs["interval"]
        verdict = "This model is better" if high < 0 else "The other is better"
        verdict = "These rows cannot tell them apart" if low <= 0 <= high else verdict
        line += f", 95% interval {low:+.4g} to {high:+.4g}. {verdict}."
    print(line)
