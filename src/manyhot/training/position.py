"""Where a training stands: all that a checkpoint needs, since the rows follow from the seed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from manyhot.models.model import Model
from manyhot.models.saved import SavedModel
from manyhot.training.curve import Curve

# One pass straight from the log; passes until validation stops improving; and the two ways to
# take in the held-out rows after that: all rows anew, or just those on top of the best model.
STREAM, SEARCH, REFIT, TOP_UP = "stream", "search", "refit", "top up"


@dataclass
class Position:
    """A place in a training, in rows learned since the start of the stage, over all its passes.

    Attributes:
        order, hold_out: what the plan was, which a resumed run must keep to.
        best_at: where the validation loss was lowest.
        gained_at: where it last fell clearly.
        mid_pass_loss: the last validation loss within the present pass.
    """

    stage: str
    order: str
    hold_out: str | None
    done: int = 0
    best_at: int = 0
    gained_at: int = 0
    best_loss: float | None = None
    mid_pass_loss: float | None = None
    best_metrics: dict[str, Any] = field(default_factory=dict)

    def to_saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "Position":
        if "order" not in saved:  # Format versions 1 and 2 did not sort by time.
            saved = {**saved, "order": "shuffled" if saved["shuffled"] else "as given"}
        return Position(**{name: saved[name] for name in _SAVED})


_SAVED = (
    *("stage", "order", "hold_out", "done", "best_at", "gained_at"),
    *("best_loss", "mid_pass_loss", "best_metrics"),
)


@dataclass
class TrainingState:
    """The model, its place and its curve, and the best model so far if that lies behind."""

    model: Model
    position: Position
    curve: Curve
    best: SavedModel | None = None
