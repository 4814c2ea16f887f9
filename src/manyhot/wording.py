"""Words that the terminal and the report share."""

from collections.abc import Mapping
from typing import Any, TypedDict

_INPUTS_SHOWN = 3
_ROLES = {
    "id": "IDs",
    "integer": "integers: each an ID, and a size",
    "amount": "amounts: by size only",
    "time": "times: by clock and calendar",
    "open": "empty so far: each cell by how it looks",
    "text": "text: words and pairs of words",
    "sizes": "lists of amounts, each by place and size",
    "weighted": "many IDs, each with a value",
    "cross": "cross",
}
SPECIAL_COLUMNS = {"weight": "Row weights", "trials": "Trials", "offset": "Offset"}


class Decision(TypedDict):
    """A guess that a summary shows: of what, how it fell, why, and which option overrides it."""

    what: str
    chosen: str
    why: str
    option: str


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def role_text(column: Mapping[str, Any]) -> str:
    if column["role"] == "vector":
        return f"vectors of length {column['length']:,}"
    if column.get("zone") not in (None, "written"):
        return f"{_ROLES['time']}, in {column['zone']}"
    if column.get("with_ids"):
        return "amounts that repeat: each an ID, and a size"
    if column["role"] != "multi":
        return _ROLES[column["role"]]
    separator = column["separator"]
    return "lists of IDs" if separator == "\x1f" else f"many IDs, split at {separator!r}"


def metric_text(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.4g}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} GB"


def model_facts(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The head of a description, as `manyhot inspect --json` gives it."""
    export = f", exported in {found['export']}" if found["export"] else ""
    settings = [
        f"--{name.replace('_', '-')} {value}" for name, value in found["settings"].items() if value
    ]
    return [
        ("Model", f"{found['model']}{export}, format version {found['format_version']}"),
        *origin_facts(found),
        ("Label", _target_text(found)),
        *[(title, found[name]) for name, title in SPECIAL_COLUMNS.items() if found[name]],
        ("Rows learned", f"{found['rows']:,}"),
        ("Size", size_text(found["bytes"] + found["dense_bytes"])),
        ("Settings", " ".join(settings) or "defaults"),
    ]


def origin_facts(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    inputs = ", ".join(found["inputs"][:_INPUTS_SHOWN])
    if found["input_count"] > _INPUTS_SHOWN:
        inputs += f" and {found['input_count'] - _INPUTS_SHOWN:,} more"
    facts = {
        "Version": found["version"],
        "Exported from": found["exported_from"],
        "Trained": found["date"],
        "Inputs": inputs,
        "Parent": found["parent"],
    }
    return [(title, text) for title, text in facts.items() if text]


def label_names(found: Mapping[str, Any]) -> list[str]:
    return [found["label"]] if isinstance(found["label"], str) else found["label"]


def _target_text(found: Mapping[str, Any]) -> str:
    names, classes = ", ".join(label_names(found)), found["classes"]
    if not classes:
        return f"{names}, a number" if found["loss"] == "squared" else f"{names}, a count or amount"
    if found["loss"] == "softmax":
        return f"{names}, one of {len(classes):,} classes"
    if found["trials"]:
        return f"{names}, a count of successes"
    return f"{names}, positive if {' or '.join(found['positives']) or classes[1]}"
