"""manyhot eval"""

import sys
from collections.abc import Mapping
from typing import Any

from typer import Exit

from manyhot.cli.options import Files, Json, Model, with_flags
from manyhot.cli.printing import print_bad_rows, print_json, print_table
from manyhot.cli.progress_bar import progress_bar
from manyhot.cli.recommend import print_list_figures
from manyhot.data.options import InputOptions, ThreadOptions
from manyhot.evaluation import by_label
from manyhot.evaluation.options import EvalOptions
from manyhot.recommending import holds_recommender
from manyhot.wording import metric_text, printable

_SLICES_SHOWN = 50
_WORSE = 3  # the exit status


@with_flags
def evaluate(
    model: Model,
    files: Files,
    options: EvalOptions,
    reading: InputOptions,
    machine: ThreadOptions,
    json: Json = False,
) -> None:
    """Measure a model on labelled rows."""
    from manyhot.data.log import Log

    is_recommender = holds_recommender(model)
    if is_recommender:
        from manyhot.evaluation.lists import evaluate_lists as measure
    else:
        from manyhot.evaluation.evaluate import evaluate as measure

    log = Log(files, reading, machine.threads)
    with progress_bar() as on_progress:
        result = measure(model, log, options, on_progress)
    print_bad_rows(log)
    if json:
        print_json(result | {"bad_rows": log.bad_rows.count})
    elif is_recommender:
        _print_lists_result(result)
    else:
        _print_result(result, options.at, options.by)
    if failures := result.get("failures"):
        verdict = f"manyhot: {model} must not replace {options.against}: {'; '.join(failures)}"
        print(printable(verdict), file=sys.stderr)
        raise Exit(_WORSE)


def _print_lists_result(result: Mapping[str, Any]) -> None:
    skipped = result["skipped_rows"]
    rows = f"{result['rows']:,}" + (f", and {skipped:,} with no user or no item" if skipped else "")
    users = f"{result['users']:,}, of whom {result['new_users']:,} are new"
    new_items = f"{result['new_item_share']:.1%} of their items, which count as misses"
    print_table([("Rows", rows), ("Users", users), ("New", new_items)])
    print()
    print_list_figures(result)
    if "against" in result:
        print(_difference_text("NDCG", result["against"], is_higher_better=True))


def _print_result(result: Mapping[str, Any], at: int | None, by: str | None) -> None:
    from manyhot.evaluation.classes import CLASS_TITLES, MEAN_TITLES
    from manyhot.models.losses import LOSSES

    skipped = result["skipped_rows"]
    rows = f"{result['rows']:,}" + (f", {skipped:,} with weight 0 or no label" if skipped else "")
    loss = LOSSES[result["loss"]]
    titles = {**loss.metric_titles, **MEAN_TITLES, "group_auc": "Group AUC"}
    titles |= {"ndcg": f"NDCG at {at}", "mrr": f"MRR at {at}"}
    labels = by_label(result)
    first = next(iter(labels.values()))
    metrics = [
        (title, *(metric_text(figures[name]) for figures in labels.values()))
        for name, title in titles.items()
        if name in first
    ]
    if "labels" in result:
        print(f"Rows  {rows}\n")
        print_table(metrics, ("", *labels), numbers_from=1)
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
        for label, figures in labels.items():
            _print_slices(f"{by}, for {label}" if label else by, figures["slices"], titles)
    if "against" in result:
        for label, theirs in by_label(result["against"]).items():
            _print_comparison(label, labels[label], theirs, titles, loss.title)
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
