"""How a model reads each column. It is chosen once, and saved with the model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.selection import Selection, find_columns, folded
from manyhot.errors import InputError
from manyhot.kernels.cpu.text_values import AMBIGUOUS, DECIMAL, INTEGER, TEXT

FORCED_ROLES = ("id", "integer", "amount")
SAMPLE_ROWS = 1_000
# A column of numbers may spell "missing" in this many ways, such as NA, null and ?.
_MISSING_SPELLINGS = 3
_RANGES_WANTED = 6
_MAX_BITS = 12


@dataclass(frozen=True)
class Column:
    name: str
    role: str
    separator: str | None = None
    bits: int = 0  # Sizes fall in 2**bits ranges per doubling.


@dataclass(frozen=True)
class Schema:
    """Column c is field c, and the crosses are the fields after those."""

    label: str
    weight: str | None
    columns: tuple[Column, ...]
    crosses: tuple[tuple[str, ...], ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def field_names(self) -> list[str]:
        return [*self.names, *map(":".join, self.crosses)]

    def describe(self) -> list[dict[str, Any]]:
        """How each field is read, for a summary."""
        crosses = [Column(":".join(members), "cross") for members in self.crosses]
        return [
            {"name": c.name, "role": c.role, "separator": c.separator}
            for c in (*self.columns, *crosses)
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> "Schema":
        columns = tuple(Column(**column) for column in saved["columns"])
        crosses = tuple(map(tuple, saved["crosses"]))
        return Schema(saved["label"], saved["weight"], columns, crosses)


@dataclass(frozen=True)
class Declared:
    """What the user says of the columns. The rest is inferred."""

    label: str | None = None
    weight: str | None = None
    ignore: Sequence[str] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    multi: Mapping[str, str] = field(default_factory=dict)
    crosses: Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        for name, role in self.roles.items():
            if role not in FORCED_ROLES:
                raise InputError(
                    f"the role of {name!r} must be one of {', '.join(FORCED_ROLES)}, not {role!r}"
                )
        for name, separator in self.multi.items():
            if len(separator.encode()) != 1:
                raise InputError(
                    f"the separator of {name!r} must be one ASCII character, not {separator!r}"
                )
        for members in self.crosses:
            if len(members) < 2:
                raise InputError(
                    f"a cross needs two columns or more, as in user:item, not {':'.join(members)!r}"
                )

    def selection(self) -> Selection:
        if self.label is None:
            raise InputError("name the column to predict with --label")
        names = [self.label] if self.weight is None else [self.label, self.weight]
        return Selection(names, ignored=self.ignore, extend=True)

    def check_agrees(self, schema: Schema, model: str) -> None:
        """A daily job may repeat its options, but a trained model cannot change how it reads."""
        forced, crosses = self.resolve(schema.names, model)
        read_as = {(column.name, column.role, column.separator) for column in schema.columns}
        used = {folded(name) for name in (schema.label, schema.weight or "", *schema.names)}
        differences = {
            "--label": self.label is not None and folded(self.label) != folded(schema.label),
            "--weight": self.weight is not None
            and folded(self.weight) != folded(schema.weight or ""),
            "--ignore": any(folded(name) in used for name in self.ignore),
            "--role or --multi": any(
                (c.name, c.role, c.separator) not in read_as for c in forced.values()
            ),
            "--cross": not crosses <= set(schema.crosses),
        }
        for option, differs in differences.items():
            if differs:
                raise InputError(
                    f"{option} differs from how {model} reads its columns; drop it, or train anew"
                )

    def resolve(
        self, names: Sequence[str], source: str
    ) -> tuple[dict[str, Column], set[tuple[str, ...]]]:
        """The declared columns and crosses, spelled and ordered as in the features `names`."""

        def spelled(name: str) -> str:
            if name == self.label or name == self.weight or name in self.ignore:
                raise InputError(
                    f"column {name!r} is the label, the weight or ignored, so it is no feature"
                )
            return names[find_columns([name], names, source)[name]]

        columns = [Column(spelled(name), role) for name, role in self.roles.items()]
        columns += [Column(spelled(name), "multi", mark) for name, mark in self.multi.items()]
        by_name = {column.name: column for column in columns}
        if len(by_name) < len(columns):
            raise InputError("a column can have only one of --role and --multi")
        crosses = {
            tuple(sorted(map(spelled, members), key=names.index)) for members in self.crosses
        }
        return by_name, crosses


def infer_schema(declared: Declared, selection: Selection, sample: Sequence[Cells]) -> Schema:
    assert declared.label is not None
    places, source = sample[0].columns, sample[0].source
    if declared.weight is not None and places[declared.weight] == places[declared.label]:
        raise InputError(f"column {declared.label!r} cannot be both the label and the weight")
    names = [name for name in selection.names if name not in (declared.label, declared.weight)]
    if not names:
        raise InputError(f"{source} has no column to learn from, besides the label")
    forced, crosses = declared.resolve(names, source)
    columns = tuple(_infer_column(name, forced.get(name), sample) for name in names)
    return Schema(declared.label, declared.weight, columns, tuple(sorted(crosses)))


def _infer_column(name: str, forced: Column | None, sample: Sequence[Cells]) -> Column:
    """Judge by distinct values, so that neither a common filler nor a stray cell decides."""
    kinds, amounts, ids = map(
        np.concatenate, zip(*(cells.numbers(name) for cells in sample), strict=True)
    )
    distinct = np.unique(ids, return_index=True)[1]
    kinds, amounts = kinds[distinct], amounts[distinct]
    column = forced or Column(name, _infer_role(kinds))
    amounts = amounts[(kinds == INTEGER) | (kinds == DECIMAL)]
    # Integers that repeat often are learned well enough one by one.
    if column.role == "amount" or (column.role == "integer" and len(amounts) > SAMPLE_ROWS / 4):
        return replace(column, bits=_infer_bits(amounts))
    return column


def _infer_role(kinds: Array) -> str:
    counts = np.bincount(kinds, minlength=AMBIGUOUS + 1)
    words, numbers = counts[TEXT], counts[[INTEGER, DECIMAL, AMBIGUOUS]].sum()
    if words > max(min(numbers, _MISSING_SPELLINGS), numbers / 10):
        return "id"
    return "amount" if counts[DECIMAL] > numbers / 10 else "integer"


def _infer_bits(amounts: Array) -> int:
    """One range per doubling suits counts, but would put all latitudes or prices in one."""
    margin = len(amounts) // 20
    middle = np.sort(amounts)[margin : len(amounts) - margin]
    patterns = np.clip(middle, -1e38, 1e38).astype(np.float32).view(np.uint32)
    wanted = min(_RANGES_WANTED, len(middle) // _RANGES_WANTED)
    enough = (
        bits for bits in range(_MAX_BITS) if len(np.unique(patterns >> (23 - bits))) >= wanted
    )
    return next(enough, _MAX_BITS)
