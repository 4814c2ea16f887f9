"""The options of reading: how files are written, and what their columns are."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from manyhot.errors import InputError
from manyhot.options import as_names, check_ranges, option

FORCED_ROLES = ("id", "integer", "amount", "time", "text", "vector", "weighted")
MAX_LABELS = 100
_SEARCHES = ("auto", "none")
_MAX_SEPARATOR_BYTES = 7

_input_option = partial(option, panel="Input")
_column_option = partial(option, panel="Columns")


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """How the files of a log are written."""

    format: str | None = _input_option(
        "table, jsonl, vw, libsvm, libffm or slot.", "NAME", shown_default="by content"
    )
    header: bool | None = _input_option(
        "Whether text names its columns. Without a header they are 1, 2, 3 and so on.",
        shown_default="a header, unless --label is a number",
    )
    separator: str | None = _input_option(
        "What stands between cells, such as :: or \\t.", "TEXT", shown_default="by content"
    )
    columns: str | None = _input_option(
        "Name the columns of text with no header, or choose among those that a file names.", "A,B"
    )
    encoding: str = _input_option("The encoding of text files.", "NAME", default="utf-8")
    decimal: str | None = _input_option(
        "The decimal mark, '.' or ','; the other then groups thousands.", "MARK"
    )
    dates: str | None = _input_option(
        "dmy or mdy, for dates like 01/02/2024.", "ORDER", choices=("dmy", "mdy")
    )
    max_bad_rows: int = _input_option(
        "Skip up to this many malformed rows, and show them.", "N", default=0, least=0
    )

    def __post_init__(self) -> None:
        check_ranges(self)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding!r} is not a text encoding") from None
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        if self.separator is not None:
            object.__setattr__(self, "separator", _spelled_separator(self.separator))

    @property
    def column_names(self) -> list[str]:
        return [name.strip() for name in self.columns.split(",")] if self.columns else []


def _spelled_separator(text: str) -> str:
    """Control characters are hard to type, so they may be written as Python writes them."""
    separator = re.sub(r"\\x([01][0-9a-fA-F])", lambda found: chr(int(found[1], 16)), text)
    separator = {"tab": "\t", "space": " "}.get(separator, separator.replace("\\t", "\t"))
    if not 0 < len(separator.encode()) <= _MAX_SEPARATOR_BYTES or {*separator} & {*'"\r\n'}:
        raise InputError(
            f"--separator takes up to {_MAX_SEPARATOR_BYTES} bytes, with no quote or line end, "
            f"not {text!r}"
        )
    return separator


@dataclass(kw_only=True, eq=False)
class ThreadOptions:
    """How much of the machine a job uses."""

    threads: int | None = option(
        "Threads to use; the result is the same.", "N", shown_default="all cores", least=1
    )


def _by_column(example: str, texts: list[str]) -> dict[str, str]:
    """Each text is cut at its last colon but for a final one, which may be a separator."""
    values: dict[str, str] = {}
    for text in texts:
        column, colon, _ = text[:-1].rpartition(":")
        if not colon:
            raise InputError(f"cannot read {text!r}; write it like {example}")
        value = text[len(column) + 1 :]
        if values.setdefault(column, value) != value:
            flag = example.split()[0]
            raise InputError(f"{flag} gives {column!r} both {values[column]!r} and {value!r}")
    return values


@dataclass(kw_only=True, eq=False)
class FeatureOptions:
    """What a user says of the columns to learn from. The rest is inferred."""

    ignore: Sequence[str] = _column_option(
        "Leave a column out. Repeat it for several.", "COLUMN", default=(), parse=tuple
    )
    roles: Mapping[str, str] | None = _column_option(
        f"Read a column as {', '.join(FORCED_ROLES[:-1])} or {FORCED_ROLES[-1]}.",
        "COLUMN:ROLE",
        flag="--role",
        parse=partial(_by_column, "--role zip:id"),
    )
    multi: Mapping[str, str] | None = _column_option(
        "Split cells into many IDs: history:'|'.",
        "COLUMN:SEP",
        parse=partial(_by_column, "--multi history:'|'"),
    )
    zone: str | None = _column_option(
        "The time zone of hours and weekdays: Asia/Tokyo, +09:00, or written for each cell's own.",
        "NAME",
        shown_default="that of the first times",
    )
    cross: Sequence[Sequence[str] | str] | str | None = _column_option(
        "Learn each combination of these columns. auto searches for pairs and triples, "
        "as all models but linear do unless given none.",
        "A:B",
        choices=_SEARCHES,
        takes_others=True,
        parse=tuple,
    )
    add: Sequence[Sequence[str] | str] | str | None = _column_option(
        "With --from, start to learn a new column, or a cross A:B.", "COLUMN", parse=tuple
    )
    drop: Sequence[Sequence[str] | str] | str | None = _column_option(
        "With --from, retire a column or a cross.", "COLUMN", parse=tuple
    )
    trials: str | None = _column_option("How many tries each row's label counts.", "COLUMN")
    offset: str | None = _column_option("Add this column to the logit, unlearned.", "COLUMN")


@dataclass(kw_only=True, eq=False)
class ColumnOptions(FeatureOptions):
    """The same, and the columns that hold what is to be predicted."""

    label: Sequence[str] | str | None = _column_option(
        "The column to predict, by name or position. Repeat it for several.", "COLUMN", parse=tuple
    )
    positive: Sequence[str] | str | None = _column_option(
        "The positive label, where labels are not 0 and 1. It may be repeated.", "WORD", parse=tuple
    )
    weight: str | None = _column_option("Each row's weight.", "COLUMN")

    @property
    def ignored(self) -> list[str]:
        return as_names(self.ignore)

    @property
    def labels(self) -> list[str]:
        return as_names(self.label)

    @property
    def positives(self) -> list[str]:
        return as_names(self.positive)

    @property
    def special_names(self) -> list[str]:
        """The columns that are read, and are no features."""
        return [
            *self.labels,
            *as_names(self.weight),
            *as_names(self.trials),
            *as_names(self.offset),
        ]

    @property
    def added(self) -> list[str | tuple[str, ...]]:
        return _entries(self.add)

    @property
    def dropped(self) -> list[str | tuple[str, ...]]:
        return _entries(self.drop)

    @property
    def named_crosses(self) -> list[Sequence[str]]:
        crosses = (cross for cross in _entries(self.cross) if cross not in _SEARCHES)
        return [cross.split(":") if isinstance(cross, str) else cross for cross in crosses]

    @property
    def searches_crosses(self) -> bool | None:
        """None leaves it to the kind of model."""
        words = {*_entries(self.cross)} & {*_SEARCHES}
        if len(words) > 1:
            raise InputError("--cross auto and --cross none contradict each other")
        return "auto" in words if words else None

    def check_columns(self) -> None:
        if len(self.labels) > MAX_LABELS:
            raise InputError(f"there are {len(self.labels):,} labels; the limit is {MAX_LABELS}")
        for name, role in (self.roles or {}).items():
            if role not in FORCED_ROLES:
                raise InputError(
                    f"the role of {name!r} must be one of {', '.join(FORCED_ROLES)}, not {role!r}"
                )
        for name, separator in (self.multi or {}).items():
            if len(separator.encode()) != 1:
                raise InputError(
                    f"the separator of {name!r} must be one ASCII character, not {separator!r}"
                )
        for members in self.named_crosses:
            if len(members) < 2:
                raise InputError(
                    f"a cross needs two columns or more, as in user:item, not {':'.join(members)!r}"
                )


def _entries(given: Sequence[Sequence[str] | str] | str | None) -> list[str | tuple[str, ...]]:
    """Columns or crosses, of which a single one may be given without a list."""
    listed = [given] if isinstance(given, str) else given or ()
    return [entry if isinstance(entry, str) else tuple(entry) for entry in listed]
