"""Print a table in Markdown, each row as soon as it is measured."""

_LEAST_WIDTH = 9
_FIRST_WIDTH = 30
TIMES = "\N{MULTIPLICATION SIGN}"


class Table:
    def __init__(self, first: str, *headings: str) -> None:
        self._widths = [max(len(heading), _LEAST_WIDTH) for heading in headings]
        print()
        self.row(first, *headings)
        self.row("-" * _FIRST_WIDTH, *("-" * (width - 1) + ":" for width in self._widths))

    def row(self, first: object, *cells: object) -> None:
        padded = [str(cell).rjust(width) for cell, width in zip(cells, self._widths, strict=True)]
        print("|", " | ".join([str(first).ljust(_FIRST_WIDTH), *padded]), "|", flush=True)


def number_text(number: float) -> str:
    """Two or three digits, which is all that a timing is good for."""
    if number >= 100:
        return f"{number:,.0f}"
    return f"{number:.1f}" if number >= 1 else f"{number:.2f}"


def time_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{number_text(seconds)} s"
    if seconds >= 1e-3:
        return f"{number_text(seconds * 1e3)} ms"
    return f"{number_text(seconds * 1e6)} µs"


def ratio_text(ratio: float) -> str:
    return f"{ratio:.0f}{TIMES}" if ratio >= 10 else f"{number_text(ratio)}{TIMES}"


def bytes_text(size: float) -> str:
    return f"{number_text(size / 1e6)} MB"
