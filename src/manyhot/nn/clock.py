"""When a table's step ends, given that several optimizers may train it."""

import weakref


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
