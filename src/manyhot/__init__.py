"""Learning from features too many to list."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manyhot.ragged import Ragged as Ragged
    from manyhot.table.entry import CountFilterEntry as CountFilterEntry
    from manyhot.table.entry import Entry as Entry
    from manyhot.table.entry import ProbabilityEntry as ProbabilityEntry

# Names load on first use: torch takes seconds to import, and the command line does without it.
_HOMES = {
    "CountFilterEntry": "manyhot.table.entry",
    "Entry": "manyhot.table.entry",
    "ProbabilityEntry": "manyhot.table.entry",
    "Ragged": "manyhot.ragged",
}
_SUBPACKAGES = ("nn", "optim")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"manyhot.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'manyhot' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBPACKAGES])
