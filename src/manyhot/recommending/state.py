"""All of a recommender that is not an array."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from manyhot.data.features.schema import Column
from manyhot.data.selection import Layout
from manyhot.models.provenance import Provenance
from manyhot.recommending.folders import KIND


@dataclass(frozen=True)
class Columns:
    """How a log is read.

    Attributes:
        separator: what parts the items of a cell, if it is text that holds several.
        integer_items: whether the items came from a table's column of integers.
    """

    user: str
    item: str
    clock: Column | None
    layout: Layout
    separator: str | None = None
    integer_items: bool = False

    @property
    def has_clock(self) -> bool:
        return self.clock is not None

    def describe(self) -> dict[str, Any]:
        return {"user": self.user, "item": self.item, "time": self.clock and self.clock.name}


@dataclass(frozen=True)
class State:
    """A model's columns, settings and origin.

    Attributes:
        repeats: whether a user's own items may return, and `given_repeats` what was asked for.
        held_out: the figures of its latest training.
        is_export: whether it is a copy for serving, which may lack the histories.
    """

    columns: Columns
    repeats: bool
    given_repeats: bool | None
    forget_after: int | None
    seed: int
    held_out: dict[str, Any] | None
    provenance: Provenance
    is_export: bool = False

    def to_saved(self) -> dict[str, Any]:
        return {"model": KIND, **asdict(self), "provenance": self.provenance.to_saved()}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "State":
        own = {name: value for name, value in saved.items() if name != "model"}
        columns = dict(own["columns"])
        columns["clock"] = columns["clock"] and Column(**_with_tuples(columns["clock"]))
        columns["layout"] = Layout(**_with_tuples(columns["layout"]))
        own["columns"] = Columns(**columns)
        own["provenance"] = Provenance.from_saved(own["provenance"])
        return State(**own)


def _with_tuples(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in saved.items()}
