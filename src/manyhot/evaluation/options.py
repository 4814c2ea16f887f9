"""The options of `manyhot eval`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from manyhot.errors import InputError
from manyhot.options import check_ranges, option


def _named_values(given: list[str]) -> dict[str, float]:
    values = {}
    for text in given:
        name, _, number = text.rpartition("=")
        if name in values:
            raise InputError(f"--value is given twice for {name!r}")
        try:
            values[name] = float(number)
        except ValueError:
            raise InputError(
                f"--value takes a label and a number, as in buy=20, not {text!r}"
            ) from None
    return values


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """What to measure besides a model's usual metrics."""

    group: str | None = option("Add the AUC within groups, such as users.", "COLUMN")
    at: int | None = option(
        "Add NDCG and MRR over the K best rows of each group, or judge lists of K.", "K", least=1
    )
    by: str | None = option("Add metrics for each value of a column.", "COLUMN")
    against: Path | None = option("Compare with another model on the same rows.", "DIR")
    chance: str | None = option(
        "The chance that each --group's chosen row had. Adds what the model would earn.", "COLUMN"
    )
    values: Mapping[str, float] | None = option(
        "What a label or class is worth to --chance; repeat it.",
        "LABEL=X",
        flag="--value",
        parse=_named_values,
    )
    fail_if_worse: bool = option(
        "Exit with status 3 if clearly worse than --against or a constant, or if the rows cannot "
        "judge.",
        default=False,
    )

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.fail_if_worse and self.against is None:
            raise InputError("--fail-if-worse needs a model to compare with; pass --against DIR")
        if self.values and self.chance is None:
            raise InputError("--value weighs the rewards of a log of choices; pass --chance too")
