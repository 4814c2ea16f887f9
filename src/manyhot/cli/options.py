"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from manyhot.data.log import Log

Files = Annotated[
    list[str],
    Argument(
        metavar="FILE...", help="Logs or folders of them, plain or compressed; - is standard input."
    ),
]
Model = Annotated[Path, Argument(metavar="DIR", help="A folder written by manyhot train.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Threads = Annotated[
    int | None,
    Option(metavar="N", help="Threads to use; the result is the same.", show_default="all cores"),
]


def _input_option(metavar: str, text: str, default: str | bool = True) -> Any:
    return Option(metavar=metavar, help=text, show_default=default, rich_help_panel="Input")


Format = Annotated[
    str | None, _input_option("NAME", "table, vw, libsvm, libffm or slot.", "by content")
]
Header = Annotated[
    bool | None,
    Option(
        help="Whether text names its columns. Without a header they are 1, 2, 3 and so on.",
        show_default="a header, unless --label is a number",
        rich_help_panel="Input",
    ),
]
Encoding = Annotated[str, _input_option("NAME", "The encoding of text files.")]
Decimal = Annotated[
    str | None,
    _input_option("MARK", "The decimal mark, '.' or ','; the other then groups thousands."),
]
Dates = Annotated[str | None, _input_option("ORDER", "dmy or mdy, for dates like 01/02/2024.")]


def open_log(
    files: list[str],
    format: str | None,
    header: bool | None,
    encoding: str,
    decimal: str | None,
    dates: str | None,
    threads: int | None,
) -> "Log":
    from manyhot.data.formats.text import TextOptions
    from manyhot.data.log import Log

    return Log(files, TextOptions(encoding, decimal, format, header, dates), threads)
