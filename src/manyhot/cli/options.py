"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from manyhot.data.log import Log

Files = Annotated[
    list[str],
    Argument(
        metavar="FILE...", help="CSV, TSV or Parquet, plain or compressed; - is standard input."
    ),
]
Model = Annotated[Path, Argument(metavar="DIR", help="A folder written by manyhot train.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Threads = Annotated[
    int | None,
    Option(metavar="N", help="Threads to use; the result is the same.", show_default="all cores"),
]
Encoding = Annotated[str, Option(metavar="NAME", help="The encoding of text files.")]
Decimal = Annotated[
    str | None,
    Option(metavar="MARK", help="The decimal mark, '.' or ','; the other then groups thousands."),
]


def open_log(files: list[str], encoding: str, decimal: str | None, threads: int | None) -> "Log":
    from manyhot.data.delimited import TextOptions
    from manyhot.data.log import Log

    return Log(files, TextOptions(encoding, decimal), threads)
