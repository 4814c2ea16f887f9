"""How a model reads each column. It is chosen once, and saved with the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from manyhot.data.cells import LIST_SEPARATOR
from manyhot.data.features.rules import ALL_RULES, Rule, shared_rules
from manyhot.data.selection import Layout, Selection

Class: TypeAlias = str | int | float | bool | None
# Of two, the first is the negative, and is None if no row has had it.
Classes: TypeAlias = tuple[Class, ...]


@dataclass(frozen=True)
class Column:
    """How one column's cells become features.

    Attributes:
        separator: what parts the values of a list. LIST_SEPARATOR is for lists that came typed
            or in brackets.
        bits: sizes fall in 2**bits ranges per doubling.
        has_months: whether times also give their month and year.
        zone: that of the clock by which times are read, or None if its times named none.
        is_flag: whether its IDs are true and false, for which 1 and 0 then stand too.
        large_ids: whether it holds IDs that float32 would round.
        centres: what is taken from each number of a vector.
        scales: what each is then divided by.
        with_sizes: whether a vector's numbers also count by their ranges.
        with_ids: whether amounts repeat, so that each is an ID too.
        rules: those that there were when the column was first read. Its IDs stay those of then.
    """

    name: str
    role: str
    separator: str | None = None
    bits: int = 0
    has_months: bool = False
    date_order: str | None = None
    zone: str | None = None
    is_flag: bool = False
    large_ids: bool = False
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    with_sizes: bool = False
    with_ids: bool = False
    rules: Rule = ALL_RULES

    @property
    def holds_many(self) -> bool:
        return self.role in ("multi", "sizes", "vector", "text", "weighted")

    @property
    def may_hold_many(self) -> bool:
        return self.holds_many or self.role == "open"

    @property
    def holds_times(self) -> bool:
        return self.role in ("time", "open")

    @property
    def mark(self) -> int:
        """The byte that parts a list's values in text. It is a bar unless training met another."""
        takes_bars = Rule.WRITTEN_LISTS in self.rules and self.role != "weighted"
        if self.separator in (None, LIST_SEPARATOR) and takes_bars:
            return ord("|")
        return ord(self.separator or LIST_SEPARATOR)


@dataclass(frozen=True)
class Schema:
    """How a model reads a log. Column c is field c, and the crosses are the fields after those.

    Attributes:
        classes: for a loss that has them.
        positives: the labels that count as true, where any other counts as false.
        dropped: the columns that the model read once or found unfit, and does not read.
        clock: the column that tells when a row happened. It need not be a feature.
    """

    labels: tuple[str, ...]
    weight: str | None
    columns: tuple[Column, ...]
    crosses: tuple[tuple[str, ...], ...]
    layout: Layout
    loss: str
    classes: Classes | None = None
    positives: tuple[str, ...] = ()
    trials: str | None = None
    offset: str | None = None
    dropped: tuple[str, ...] = ()
    clock: Column | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def rules(self) -> Rule:
        """Those that hold for whole files."""
        return shared_rules(column.rules for column in self.columns)

    @property
    def field_names(self) -> list[str]:
        return [*self.names, *map(":".join, self.crosses)]

    @property
    def field_members(self) -> list[tuple[str, ...]]:
        return [*((name,) for name in self.names), *self.crosses]

    @property
    def special_names(self) -> list[str]:
        """The columns that it reads, and that are no features."""
        names = *self.labels, self.weight, self.trials, self.offset
        return [name for name in names if name is not None]

    def describe_targets(self) -> dict[str, Any]:
        """What is predicted, for a summary."""
        return {
            "label": self.labels[0] if len(self.labels) == 1 else list(self.labels),
            "classes": self.classes,
            "positives": list(self.positives),
            "weight": self.weight,
            "trials": self.trials,
            "offset": self.offset,
        }

    def describe(self) -> list[dict[str, Any]]:
        """How each field is read, for a summary."""
        crosses = [Column(":".join(members), "cross") for members in self.crosses]
        return [
            {"name": c.name, "role": c.role, "separator": c.separator}
            | ({"zone": c.zone} if c.role == "time" else {})
            | ({"with_ids": True} if c.with_ids else {})
            | ({"length": len(c.centres)} if c.role == "vector" else {})
            for c in (*self.columns, *crosses)
        ]

    def selection(self, *, labelled: bool, others: Sequence[str] = ()) -> Selection:
        """The columns to read from a log for this model."""
        selection = Selection(
            self.labels,
            self.weight,
            others,
            trials=self.trials,
            labelled=labelled,
            layout=self.layout,
        )
        selection.offset = self.offset
        columns = (*self.columns, self.clock) if self.clock else self.columns
        selection.follow_rules({x.name: x.rules for x in columns if x.rules != ALL_RULES})
        return selection
