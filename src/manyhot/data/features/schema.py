"""How a model reads each column. It is chosen once, and saved with the model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from manyhot.data.features.labels import Classes
from manyhot.data.selection import Layout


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
    """Column c is field c, and the crosses are the fields after those."""

    label: str
    weight: str | None
    columns: tuple[Column, ...]
    crosses: tuple[tuple[str, ...], ...]
    classes: Classes | None  # None for regression
    layout: Layout

    @property
    def loss(self) -> str:
        return "squared" if self.classes is None else "logistic"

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
        return Schema(
            saved["label"],
            saved["weight"],
            tuple(Column(**column) for column in saved["columns"]),
            tuple(map(tuple, saved["crosses"])),
            saved["classes"] and tuple(saved["classes"]),
            Layout.from_json(saved["layout"]),
        )
