"""The summary of a training, for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from manyhot.cli.printing import print_table
from manyhot.wording import (
    SPECIAL_COLUMNS,
    Decision,
    label_names,
    metric_text,
    printable,
    role_text,
)

_REFITS = {"anew": ", then again on all rows", "on top": ", then the held-out rows", None: ""}
_MOST_CROSSES_LISTED = 16
# The numbers of rows for which the stack is suggested.
_LEAST_FOR_STACK, _MOST_FOR_STACK = 1000, 1_000_000
_REMARKS = {
    "leaking_columns": "may leak the label: by itself it predicts it almost perfectly. "
    "If it is not known when you predict, leave it out with --ignore.",
    "new_columns": "is new, and not used. Learn it with --add, or pass it over with --ignore.",
    "changed_columns": "has suddenly almost no value that the model has seen. "
    "Check whether its spelling has changed.",
    "constant_labels": "has had the same label in every row, so only that is predicted.",
}


def print_summary(summary: Mapping[str, Any]) -> None:
    columns = [(name, "the label") for name in label_names(summary)]
    special = ((summary[name], title.lower()) for name, title in SPECIAL_COLUMNS.items())
    columns += [(name, title) for name, title in special if name]
    columns += _roles(summary["columns"])
    columns += [(name or "(no name)", "not used") for name in summary["unused_columns"]]
    print_table(columns, ("Column", "Read as"))
    print()
    print_decisions(summary["decisions"])
    print()
    print_table(_figures(summary))
    for key, remark in _REMARKS.items():
        for name in summary[key]:
            print(f"\nColumn {printable(repr(name))} {remark}")
    for jump in summary["rate_jumps"]:
        print(
            f"\nThe mean of {printable(repr(jump['label']))} has jumped from {jump['before']:.4g} "
            f"to {jump['now']:.4g}. Check that these rows' labels are complete."
        )
    if (
        summary["model"] == "linear"
        and _LEAST_FOR_STACK <= summary["total_rows"] <= _MOST_FOR_STACK
    ):
        print("\nOn a log of this size, --model stack takes seconds and is usually more accurate.")


def print_decisions(decisions: Sequence[Decision]) -> None:
    print_table(
        (x["what"][0].upper() + x["what"][1:], f"{x['chosen']}: {x['why']} ({x['option']})")
        for x in decisions
    )


def _roles(columns: Sequence[Mapping[str, Any]]) -> list[tuple[str, str]]:
    crosses = sum(column["role"] == "cross" for column in columns)
    if crosses <= _MOST_CROSSES_LISTED:
        return [(column["name"], role_text(column)) for column in columns]
    return [*_roles(columns[:-crosses]), (f"{crosses} crosses", "see manyhot inspect")]


def _figures(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    settings, valid = summary["settings"], summary["valid"]
    if summary["model"] != "linear":
        attends = f", attending over {settings['history']} for {settings['item']}"
        yield "Model", summary["model"] + (attends if settings["history"] else "")
    yield "Rows", f"{summary['rows']:,} in {summary['seconds']:.1f} s"
    if summary["skipped_rows"]:
        yield "Rows skipped", f"{summary['skipped_rows']:,}, with no label or weight 0"
    if summary["thinned_rows"]:
        yield "Negatives left out", f"{summary['thinned_rows']:,}"
    if valid or summary["epochs"] != 1:
        yield "Passes", f"{summary['epochs']}" + _REFITS[valid and valid["refit"]]
    yield from _metrics("Progressive", summary["loss"], summary)
    if valid:
        yield "Validation rows", f"{valid['rows']:,}"
        yield from _metrics("Validation", summary["loss"], valid)
    if "network_percent" in summary:
        percent = summary["network_percent"]
        yield "Network", f"{percent}% of its corrections apply" if percent else "left out"
    if settings["hashed_weights"]:
        yield "Hashed weights", f"{settings['hashed_weights']:,}"
    else:
        waiting = f", and {summary['waiting_ids']:,} waiting" if summary["waiting_ids"] else ""
        yield "IDs admitted", f"{summary['ids']:,}{waiting}"
        yield "Non-zero weights", f"{summary['nonzero_weights']:,}"
        if "embeddings" in summary:
            yield "Embeddings", f"{summary['embeddings']:,}"
    yield "Model memory", f"{summary['memory_bytes'] / 1e6:,.1f} MB"


def _metrics(stage: str, loss: str, figures: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    from manyhot.models.losses import LOSSES

    for name in LOSSES[loss].headline_metrics:
        title = LOSSES[loss].metric_titles[name]
        title = title if title.isupper() or title.startswith("Poisson") else title.lower()
        for label, own in figures.get("labels", {"": figures}).items():
            yield f"{stage} {title}" + (f" of {label}" if label else ""), metric_text(own[name])
