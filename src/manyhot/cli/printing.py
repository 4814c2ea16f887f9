"""Text for the terminal. Users' text never passes as markup or as control codes."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from manyhot.wording import printable

if TYPE_CHECKING:
    from manyhot.data.log import Log

_MAX_PADDED = 48


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_bad_rows(log: "Log") -> None:
    """Say what `--max-bad-rows` has skipped, on standard error so that results stay whole."""
    if bad := log.bad_rows.count:
        print(
            f"Skipped {bad:,} bad row{'s' * (bad > 1)} of {printable(log.name)}:", file=sys.stderr
        )
        for message in log.bad_rows.first:
            print(f"  {printable(message)}", file=sys.stderr)
        if bad > len(log.bad_rows.first):
            print("  and more", file=sys.stderr)


def print_skipped_files(skipped: Sequence[str]) -> None:
    if skipped:
        others = f" and {len(skipped) - 1:,} more" if len(skipped) > 1 else ""
        note = f"skipped {skipped[0]}{others}, which the model has already learned"
        print(f"manyhot: {printable(note)}; --again would learn it again", file=sys.stderr)


def print_table(
    rows: Iterable[Sequence[str]], header: Sequence[str] = (), *, numbers_from: int = 99
) -> None:
    """Columns from `numbers_from` on are aligned to the right."""
    from rich.cells import cell_len  # Rich's own tables take a millisecond a row.

    lines = [[*map(printable, row)] for row in ([header, *rows] if header else rows)]
    widths = [min(max(map(cell_len, column)), _MAX_PADDED) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = enumerate(zip(line, gaps, strict=True))
        print(
            "  ".join(gap + x if at >= numbers_from else x + gap for at, (x, gap) in cells).rstrip()
        )
