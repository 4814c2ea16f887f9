"""The options that a model keeps, and that `--from` carries over."""

import re
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from manyhot.errors import InputError
from manyhot.options import check_ranges, flag_of, option
from manyhot.table.entry import Entry

DEFAULT_DIM = 8
NO_CLOCK = "none"
_MAX_DIM = 256
_MAX_L1 = 1e30
_LEAST_RATE = 1e-9
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_BOUNDS_OF_TABLES = ("entry", "max_rows", "forget_after")

_model_option = partial(option, panel="Model")
_time_option = partial(option, panel="Time")


@dataclass(kw_only=True, eq=False)
class SettingOptions:
    """The settings as a user gives them. One left at None is the saved model's, or the default."""

    l1: float | None = _model_option(
        "Shrink the export: a weight stays zero until its gradients sum to X.",
        "X",
        shown_default="0",
    )
    entry: Entry | str | None = _model_option(
        "When an ID earns a weight: count_filter_entry:2, probability_entry:0.1.",
        "RULE",
        shown_default="none",
    )
    max_rows: int | None = _model_option("Keep at most N IDs, dropping the coldest.", "N", least=1)
    seed: int | None = _model_option("Seeds every random choice.", "N", shown_default="0")
    forget_after: int | None = option(
        "Drop IDs that the last N rows lack.", "N", panel="Long runs", least=0
    )
    sampled_at: float | None = option(
        "The log holds only this share of the negatives.", "R", panel="Long runs", shown_default="1"
    )
    time: str | None = _time_option(
        "The clock, which tells when a row happened: a column of times or numbers, or none.",
        "COLUMN",
        shown_default="the column with the latest times",
        choices=(NO_CLOCK,),
        takes_others=True,
    )
    level: str | None = _time_option(
        "End at the rate of the latest rows, or of all.",
        "WHICH",
        shown_default="latest with a clock, else all",
        choices=("latest", "all"),
    )
    label_delay: str | None = _time_option(
        "Leave rows this close to the latest time for a later run, such as 7d or 12h.", "SPAN"
    )
    dim: int | None = _model_option(
        "The width of a deep model's embeddings.", "N", shown_default=str(DEFAULT_DIM)
    )
    hashed_weights: int | None = _model_option(
        "Give a deep model N shared weights, not tables.", "N"
    )
    history: str | None = _model_option(
        "The list that din attends over.", "COLUMN", shown_default="found"
    )
    item: str | None = _model_option(
        "The candidate that din matches.", "COLUMN", shown_default="found"
    )


SETTING_NAMES = tuple(declared.name for declared in fields(SettingOptions))


@dataclass(kw_only=True)
class Settings(SettingOptions):
    """The settings that hold for a model, checked."""

    l1: float = 0.0
    entry: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_ranges(SettingOptions(**self.to_saved()))
        if not 0 <= self.l1 <= _MAX_L1:
            raise InputError(f"--l1 must be a finite number of at least 0, not {self.l1}")
        if self.sampled_at is not None:
            check_rate("--sampled-at", self.sampled_at)
        if self.label_delay is not None:
            parse_delay(self.label_delay)
        if self.dim is not None and not 1 <= self.dim <= _MAX_DIM:
            raise InputError(f"--dim must be from 1 to {_MAX_DIM}, not {self.dim}")
        try:
            self.entry_rule()
        except ValueError as error:
            raise InputError(f"--entry {error}") from None
        if self.hashed_weights is not None:
            self._check_hashed_weights(self.hashed_weights)

    @staticmethod
    def of(given: SettingOptions, saved: "Settings | None" = None) -> "Settings":
        """The settings that were given, over those of a saved model or the defaults."""
        values = saved.to_saved() if saved else {}
        for name in SETTING_NAMES:
            if (value := getattr(given, name)) is not None:
                values[name] = str(value) if isinstance(value, Entry) else value
        return Settings(**values)

    def to_saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTING_NAMES}

    @property
    def unsigned_seed(self) -> int:
        return self.seed % 2**64

    def entry_rule(self) -> Entry | None:
        return None if self.entry in (None, "none") else Entry.parse(str(self.entry))

    def _check_hashed_weights(self, count: int) -> None:
        least = 2 * (self.dim or DEFAULT_DIM)
        if not least <= count < 2**32:
            raise InputError(f"--hashed-weights must be from {least} to 2**32 - 1, not {count}")
        for name in _BOUNDS_OF_TABLES:
            if getattr(self, name) not in (None, 0, "none"):
                raise InputError(f"{flag_of(name)} bounds a table; --hashed-weights has none")


def parse_delay(delay: str) -> tuple[float, bool]:
    """The span, and whether it is in seconds or in a clock's own numbers."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", str(delay))
    if not found:
        raise InputError(f"--label-delay takes a span such as 30m, 12h, 7d or 2w, not {delay!r}")
    return float(found[1]) * _SECONDS.get(found[2], 1), bool(found[2])


def check_rate(flag: str, rate: float) -> None:
    if not _LEAST_RATE <= rate <= 1:
        raise InputError(f"{flag} must be above 0 and at most 1, not {rate}")
