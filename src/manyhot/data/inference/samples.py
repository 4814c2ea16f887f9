"""For recommending/columns.py, until it takes `LookAhead`."""

from collections.abc import Sequence

from manyhot.data.cells import Cells
from manyhot.data.inference.look_ahead import LookAhead


class Sampler(LookAhead):
    @property
    def blocks(self) -> list[Cells]:
        return self.first_blocks

    def values(self, names: Sequence[str]) -> dict[str, Cells]:
        return {name: self.first_values(name) for name in names}
