"""All of a recommender that is not an array. The names of the fields are part of the format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from manyhot.data.features.schema import Column
from manyhot.data.selection import Layout
from manyhot.models.provenance import Provenance
from manyhot.models.settings import NO_CLOCK
from manyhot.models.storage import from_json
from manyhot.recommending import KIND

_CLOCK_FIELDS = "name", "role", "date_order", "zone"


@dataclass(frozen=True)
class Columns:
    """How a log is read.

    Attributes:
        separator: what parts the items of a cell, if it is text that holds several.
        ignored: the columns that the user has said are no label.
        integer_items: whether the items came from a table's column of integers.
    """

    user: str
    item: str
    clock: Column | None
    layout: Layout
    separator: str | None = None
    ignored: tuple[str, ...] = ()
    integer_items: bool = False

    @property
    def has_clock(self) -> bool:
        return self.clock is not None

    @property
    def clock_name(self) -> str:
        """As `--time` would give it."""
        return self.clock.name if self.clock else NO_CLOCK

    def describe(self) -> dict[str, Any]:
        return {"user": self.user, "item": self.item, "time": self.clock and self.clock.name}

    def to_saved(self) -> dict[str, Any]:
        clock = self.clock and {name: getattr(self.clock, name) for name in _CLOCK_FIELDS}
        return vars(self) | {"clock": clock, "layout": vars(self.layout)}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "Columns":
        clock = saved["clock"] and from_json(Column, saved["clock"])
        return from_json(Columns, saved, clock=clock, layout=from_json(Layout, saved["layout"]))


@dataclass(frozen=True)
class RecommenderState:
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

    @property
    def choices(self) -> dict[str, Any]:
        """The options that hold for later trainings too, unless they are given anew."""
        return {"repeats": self.given_repeats, "forget_after": self.forget_after, "seed": self.seed}

    def to_saved(self) -> dict[str, Any]:
        columns, provenance = self.columns.to_saved(), self.provenance.to_saved()
        return {"model": KIND, **vars(self), "columns": columns, "provenance": provenance}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "RecommenderState":
        columns = Columns.from_saved(saved["columns"])
        provenance = Provenance.from_saved(saved["provenance"])
        return from_json(RecommenderState, saved, columns=columns, provenance=provenance)
