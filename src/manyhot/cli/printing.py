"""Text for the terminal. Users' text never passes as markup or as control codes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from manyhot.wording import metric_text as metric_text
from manyhot.wording import printable as printable
from manyhot.wording import role_text as role_text


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(
    rows: Iterable[Sequence[str]], header: Sequence[str] = (), *, numbers_from: int = 99
) -> None:
    """Columns from `numbers_from` on are aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=bool(header), pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for place, column in enumerate(table.columns):
        column.overflow, column.justify = "fold", "right" if place >= numbers_from else "left"
    console = Console()
    if not console.is_terminal:
        console.width = 1000
    console.print(table)
