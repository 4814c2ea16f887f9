"""An optimizer's step as a table sees it: the rule that it applies, and when it ends."""

import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from manyhot.table.backend import RowGradient, Settings
from manyhot.table.cpu.update import Update
from manyhot.table.state import State


class GroupRule(NamedTuple):
    """An optimizer's compiled rule, with the states and the settings of one of its groups."""

    update: Update
    states: Mapping[str, State]
    settings: Settings


def by_rate(
    gradient: RowGradient, settings: Settings, lr_scales: Mapping[int, float]
) -> Iterator[tuple[RowGradient, Settings]]:
    """The gradient in parts, each with its settings. `lr_scales` has a factor for some fields."""
    if not lr_scales:
        yield gradient, settings
        return
    if "lr" not in settings:
        raise ValueError("a feature has an lr_scale, but its optimizer has no setting lr")
    is_plain = torch.ones_like(gradient.fields, dtype=torch.bool)
    for field, scale in lr_scales.items():
        is_own = gradient.fields == field
        is_plain &= ~is_own
        yield gradient.only(is_own), {**settings, "lr": settings["lr"] * scale}
    yield gradient.only(is_plain), settings


class StepClock:
    """A round of training lookups and optimizers' steps is one step of the table.

    The first optimizer to step after a lookup ends the table's step. So does one that steps
    again, which lets IDs age while the table goes unused.
    """

    def __init__(self) -> None:
        self._has_stepped: weakref.WeakSet[object] = weakref.WeakSet()

    def note_lookup(self) -> None:
        self._has_stepped.clear()

    def is_late(self, optimizer: object) -> bool:
        """Whether another optimizer has already ended the step that this one is taking."""
        return len(self._has_stepped) > 0 and optimizer not in self._has_stepped

    def note_step(self, optimizer: object) -> None:
        if not self.is_late(optimizer):
            self._has_stepped.clear()
        self._has_stepped.add(optimizer)
