"""What a user asks of training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyhot.data.features.declared import Declared
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.training.hold_out import parse_hold_out

MODELS = ("linear", "fm", "deepfm", "dcn", "din")


@dataclass(frozen=True)
class Training:
    """An option left at None takes the default that suits the model and the other options.

    `settings` holds only the fields of `Settings` that were given, so saved ones carry over.
    """

    declared: Declared
    settings: Mapping[str, Any] = field(default_factory=dict)
    start_from: Path | None = None
    shuffle: bool | None = None
    model: str | None = None
    epochs: int | None = None
    valid: Log | None = None
    hold_out: str | None = None
    refit: bool = True
    auto_cross: bool | None = None
    negative_rate: float = 1.0
    sampled_at: float = 1.0
    device: str = "cpu"
    partial: bool = False  # The log is one batch of many: by default one pass, in its own order.
    ranks: Ranks = field(default=SINGLE_PROCESS, repr=False)  # The processes that train together.

    def __post_init__(self) -> None:
        if self.model not in (None, *MODELS):
            raise InputError(f"--model must be one of {', '.join(MODELS)}, not {self.model!r}")
        if self.epochs is not None and self.epochs < 1:
            raise InputError(f"--epochs must be at least 1, not {self.epochs}")
        if self.hold_out is not None:
            parse_hold_out(self.hold_out)
            if self.valid is not None and self.hold_out != "none":
                raise InputError("--valid and --hold-out each choose the validation rows; give one")
            if self.auto_cross and self.valid is None and self.hold_out == "none":
                raise InputError("--cross auto needs validation rows; drop --hold-out none")
        for option, rate in ("negative-rate", self.negative_rate), ("sampled-at", self.sampled_at):
            if not 1e-9 <= rate <= 1:
                raise InputError(f"--{option} must be above 0 and at most 1, not {rate}")
        if self.ranks.size > 1 and self.device != "cpu":
            raise InputError("several ranks train on the CPU only; drop --device")

    @property
    def kept_columns(self) -> list[str]:
        """Those that are read for the hold-out, be they features or not."""
        column = parse_hold_out(self.hold_out or "none")[1]
        return [] if column is None else [column]

    def hold_out_for(self, kind: str) -> str | None:
        """Rows are held out wherever there is something for them to decide."""
        if self.valid is not None or self.hold_out == "none":
            return None
        one_pass = self.epochs == 1 or (self.epochs is None and (kind == "linear" or self.partial))
        return self.hold_out or (None if one_pass and not self.auto_cross else "random")
