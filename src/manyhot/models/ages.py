"""Tables count age in steps, and users count it in rows."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_MAX_MARKS, _PRECISION = 512, 16
# Forgetting reads the whole table, so it waits for this share of the idle time to pass.
_SWEEP_SHARE = 16


@dataclass
class Ages:
    """Each mark says that a step began after so many rows. Older marks lie further apart."""

    rows: list[int] = field(default_factory=lambda: [0])
    steps: list[int] = field(default_factory=lambda: [0])
    swept_at: int = 0

    def mark(self, rows: int, step: int) -> None:
        if rows == self.rows[-1]:
            self.steps[-1] = step  # A later pass over the same rows makes no ID older.
            return
        self.rows.append(rows)
        self.steps.append(step)
        if len(self.rows) > _MAX_MARKS:
            # From the newest back, keep a mark if it lies far enough from the last one kept.
            kept = [len(self.rows) - 1]
            for place in reversed(range(len(self.rows) - 1)):
                gap, age = self.rows[kept[-1]] - self.rows[place], rows - self.rows[place]
                if gap * _PRECISION >= age or place == 0:
                    kept.append(place)
            self.rows = [self.rows[place] for place in reversed(kept)]
            self.steps = [self.steps[place] for place in reversed(kept)]

    def sweep(self, idle_rows: int, rows: int) -> int | None:
        """The step before which IDs have been idle for `idle_rows`, if it is time to drop them."""
        if rows <= idle_rows or (rows - self.swept_at) * _SWEEP_SHARE < idle_rows:
            return None
        self.swept_at = rows
        return self.steps[bisect_right(self.rows, rows - idle_rows) - 1]

    def to_saved(self) -> dict[str, Any]:
        return {"rows": self.rows, "steps": self.steps, "swept_at": self.swept_at}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "Ages":
        return Ages(list(saved["rows"]), list(saved["steps"]), saved["swept_at"])
