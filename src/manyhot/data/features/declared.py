"""What a user says of the columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from manyhot.data.features.labels import LOSSES, Classes, same_class
from manyhot.data.features.schema import Column, Schema
from manyhot.data.selection import Selection, find_columns, folded
from manyhot.errors import InputError

FORCED_ROLES = ("id", "integer", "amount", "time", "weighted")


@dataclass(frozen=True)
class Declared:
    """What the user says of the columns. The rest is inferred."""

    label: str | None = None
    weight: str | None = None
    ignore: Sequence[str] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    multi: Mapping[str, str] = field(default_factory=dict)
    crosses: Sequence[Sequence[str]] = ()
    loss: str | None = None
    positive: str | None = None
    classes: Classes | None = None  # for callers that know both, with their types

    def __post_init__(self) -> None:
        if self.loss not in (None, *LOSSES):
            raise InputError(f"--loss must be {' or '.join(LOSSES)}, not {self.loss!r}")
        if self.loss == "squared" and self.positive is not None:
            raise InputError("--positive names a class, but --loss squared predicts a number")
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
        return Selection(self.label, self.weight, ignored=self.ignore)

    def check_agrees(self, schema: Schema, model: str) -> None:
        """A daily job may repeat its options, but a trained model cannot change how it reads."""
        forced, crosses = self.resolve(schema.names, model)
        read_as = {(column.name, column.role, column.separator) for column in schema.columns}
        used = {folded(name) for name in (schema.label, schema.weight or "", *schema.names)}
        differences = {
            "--label": self.label is not None and folded(self.label) != folded(schema.label),
            "--weight": self.weight is not None
            and folded(self.weight) != folded(schema.weight or ""),
            "--loss": self.loss not in (None, schema.loss),
            "--positive": self.positive is not None
            and not (schema.classes and same_class(self.positive, schema.classes[1])),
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
