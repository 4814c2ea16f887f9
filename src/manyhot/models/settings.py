"""The settings that a model keeps, and that `--from` carries over."""

from dataclasses import dataclass

from manyhot.errors import InputError
from manyhot.table.entry import Entry

DEEP_ONLY = ("dim", "hashed_weights", "history", "item")
_TABLES_ONLY = ("entry", "max_rows", "forget_after")
_MAX_DIM = 256


@dataclass(frozen=True)
class Settings:
    l1: float = 0.0
    entry: str | None = None
    max_rows: int | None = None
    seed: int = 0
    forget_after: int | None = None  # rows; 0 is never
    dim: int | None = None
    hashed_weights: int | None = None
    history: str | None = None  # the columns of din's attention
    item: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.l1 <= 1e30:
            raise InputError(f"--l1 must be a finite number of at least 0, not {self.l1}")
        if self.max_rows is not None and self.max_rows < 1:
            raise InputError(f"--max-rows must be at least 1, not {self.max_rows}")
        if self.forget_after is not None and self.forget_after < 0:
            raise InputError(f"--forget-after must be at least 0, not {self.forget_after}")
        if self.dim is not None and not 1 <= self.dim <= _MAX_DIM:
            raise InputError(f"--dim must be from 1 to {_MAX_DIM}, not {self.dim}")
        try:
            self.entry_rule()
        except ValueError as error:
            raise InputError(f"--entry {error}") from None
        if self.hashed_weights is not None:
            if not (least := 2 * (self.dim or 8)) <= self.hashed_weights < 2**32:
                raise InputError(
                    f"--hashed-weights must be from {least} to 2**32 - 1, not {self.hashed_weights}"
                )
            for name in _TABLES_ONLY:
                if getattr(self, name) not in (None, 0, "none"):
                    raise InputError(f"{option(name)} bounds a table; --hashed-weights has none")

    def entry_rule(self) -> Entry | None:
        return None if self.entry in (None, "none") else Entry.parse(str(self.entry))


def option(name: str) -> str:
    """A setting as the command line spells it."""
    return "--" + name.replace("_", "-")
