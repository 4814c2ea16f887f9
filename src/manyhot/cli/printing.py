"""Text for the terminal. Users' text never passes as markup or as control codes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_ROLES = {
    "id": "IDs",
    "integer": "integers: each an ID, and a size",
    "amount": "amounts: by size only",
    "time": "times: hour and weekday",
    "vector": "lists of amounts, each by place and size",
    "weighted": "many IDs, each with a value",
    "cross": "cross",
}


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(
    rows: Iterable[Sequence[str]], header: Sequence[str] = (), *, numbers_from: int = 99
) -> None:
    """Columns from `numbers_from` on are aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for place, column in enumerate(table.columns):
        column.overflow, column.justify = "fold", "right" if place >= numbers_from else "left"
    console = Console()
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def role_text(column: Mapping[str, Any]) -> str:
    if column["role"] != "multi":
        return _ROLES[column["role"]]
    separator = column["separator"]
    return "lists of IDs" if separator == "\x1f" else f"many IDs, split at {separator!r}"


def metric_text(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"
