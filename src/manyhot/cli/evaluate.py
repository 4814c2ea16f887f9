"""manyhot eval"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from manyhot.cli.options import Files, Json, Model, with_flags
from manyhot.cli.printing import print_bad_rows, print_json, print_table
from manyhot.cli.progress_bar import progress_bar
from manyhot.cli.recommend import evaluate_recommender
from manyhot.data.options import InputOptions, ThreadOptions
from manyhot.errors import InputError
from manyhot.recommending.folders import holds_recommender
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
    chance: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="The chance that each --group's chosen row had. Adds what the model would earn.",
        ),
    ] = None,
    value: Annotated[
        list[str] | None,
        Option(metavar="LABEL=X", help="What a label or class is worth to --chance; repeat it."),
    ] = None,
    fail_if_worse: Annotated[
        bool,
        Option(
            "--fail-if-worse",
            help="Exit with status 3 if clearly worse than --against or a constant, or if the "
            "rows cannot judge.",
        ),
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
    if holds_recommender(model):
        if group or by or chance or value:
            raise InputError("a recommender takes none of --group, --by, --chance and --value")
        evaluate_recommender(model, log, at, against, fail_if_worse=fail_if_worse, json=json)
        return
    with progress_bar() as on_progress:
        result = evaluation.evaluate(
            model,
            log,
            on_progress,
            group=group,
            at=at,
            by=by,
            against=against,
            chance=chance,
            values=dict(map(_named_value, value or ())),
            with_gate=fail_if_worse,
        )
    print_bad_rows(log)
    result["bad_rows"] = log.bad_rows.count
    if json:
        print_json(result)
    else:
        _print_result(result, at, by)
    if failures := result.get("failures"):
        verdict = f"manyhot: {model} must not replace {against}: {'; '.join(failures)}"
        print(printable(verdict), file=sys.stderr)
        raise Exit(_WORSE)


def _named_value(given: str) -> tuple[str, float]:
    name, _, number = given.rpartition("=")
    try:
        return name, float(number)
    except ValueError:
        raise InputError(
            f"--value takes a label and a number, as in buy=20, not {given!r}"
        ) from None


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
    if "policy" in result:
        _print_policy(result["policy"], result.get("against", {}).get("policy"))


def _print_policy(ours: Mapping[str, Any], theirs: Mapping[str, Any] | None) -> None:
    reward = metric_text(ours["reward"])
    if ours["interval"]:
        reward += ", 95% interval {} to {}".format(*map(metric_text, ours["interval"]))
    skipped = ours["skipped_requests"]
    requests = f"{ours['requests']:,}" + (f", and {skipped:,} with no choice" if skipped else "")
    rows = [
        ("Requests", requests),
        ("Effective requests", f"{ours['effective_requests']:,.0f}"),
        ("Reward of the log's choices", metric_text(ours["logged"])),
        ("Reward of this model's", reward),
    ]
    if theirs:
        rows.append(("Reward of the other's", metric_text(theirs["reward"])))
    print()
    print_table(rows)
    if theirs:
        print(_difference_text("reward", theirs, is_higher_better=True))
    for figures, whose in ((ours, "this model"), (theirs, "the other")):
        if figures and figures["too_thin"]:
            print(f"The log is too thin to judge {whose}, since {figures['too_thin']}.")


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
    if theirs["difference"] is not None:
        print(_difference_text(loss.lower(), theirs, is_higher_better=False))


def _difference_text(what: str, theirs: Mapping[str, Any], *, is_higher_better: bool) -> str:
    line = f"Difference in {what}: {theirs['difference']:+.4g}"
    if not theirs["interval"]:
        return line
    low, high = theirs["interval"]
    if low <= 0 <= high:
        verdict = "These rows cannot tell them apart"
    else:
        verdict = "This model is better" if (low > 0) == is_higher_better else "The other is better"
    return f"{line}, 95% interval {low:+.4g} to {high:+.4g}. {verdict}."
