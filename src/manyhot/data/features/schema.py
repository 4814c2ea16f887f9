"""How a model reads each column. It is chosen once, and saved with the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from manyhot.data.selection import Layout, Selection

Class: TypeAlias = str | int | float | bool | None
# The negative class and the positive one. The first is None if no row has had it.
Classes: TypeAlias = tuple[Class, Class]


@dataclass(frozen=True)
class Column:
    name: str
    role: str
    separator: str | None = None
    bits: int = 0  # Sizes fall in 2**bits ranges per doubling. For times, 1 adds month and year.
    date_order: str | None = None

    @property
    def holds_many(self) -> bool:
        return self.role in ("multi", "vector", "weighted")


@dataclass(frozen=True)
class Schema:
    """How a model reads a log. Column c is field c, and the crosses are the fields after those."""

    label: str
    weight: str | None
    columns: tuple[Column, ...]
    crosses: tuple[tuple[str, ...], ...]
    layout: Layout
    loss: str
    classes: Classes | None = None  # for a loss that has them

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

    def selection(self, *, labelled: bool, others: Sequence[str] = ()) -> Selection:
        """The columns to read from a log for this model."""
        return Selection(self.label, self.weight, others, labelled=labelled, layout=self.layout)
