"""Rules for when an ID earns a row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral, Real


class Entry(ABC):
    """Decides at which occurrence an ID is admitted. Until then it reads as zeros."""

    @abstractmethod
    def __str__(self) -> str:
        """The text form, which `parse` reads."""

    @staticmethod
    def parse(text: str) -> "Entry":
        """Read `count_filter_entry:20` or `probability_entry:0.5`."""
        name, _, argument = str(text).partition(":")
        try:
            if name == "count_filter_entry":
                return CountFilterEntry(int(argument))
            if name == "probability_entry":
                return ProbabilityEntry(float(argument))
        except ValueError:
            pass
        raise ValueError(
            f"{text!r} is not an entry rule; write count_filter_entry:N with a whole N >= 0, "
            "or probability_entry:P with 0 < P < 1"
        )


@dataclass(frozen=True)
class CountFilterEntry(Entry):
    """Admit an ID at its `count_filter`-th occurrence. A waiting ID costs a counter, not a row."""

    count_filter: int

    def __post_init__(self) -> None:
        count: object = self.count_filter
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0:
            raise ValueError(f"count_filter must be an integer of at least 0, not {count!r}")
        object.__setattr__(self, "count_filter", int(count))

    def __str__(self) -> str:
        return f"count_filter_entry:{self.count_filter}"


@dataclass(frozen=True)
class ProbabilityEntry(Entry):
    """Admit an ID with this chance at each occurrence. A waiting ID costs nothing."""

    probability: float

    def __post_init__(self) -> None:
        chance: object = self.probability
        if not isinstance(chance, Real) or not 0 < float(chance) < 1:
            raise ValueError(f"probability must be a float between 0 and 1, not {chance!r}")
        object.__setattr__(self, "probability", float(chance))

    def __str__(self) -> str:
        return f"probability_entry:{self.probability}"
