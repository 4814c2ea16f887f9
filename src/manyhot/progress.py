"""How a long job tells its caller where it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Progress:
    stage: str
    rows: int
    share: float | None = None  # None where the input's size is unknown
    loss: float | None = None


OnProgress: TypeAlias = Callable[[Progress], None]


def ignore_progress(_: Progress) -> None:
    pass
