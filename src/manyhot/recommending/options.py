"""The options of a training that recommends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from manyhot.options import option

# Of the lists that the command writes and judges, unless it is asked for another.
USUAL_LENGTH = 20

_option = partial(option, panel="Recommending")


@dataclass(frozen=True, kw_only=True)
class RecommendOptions:
    """The options that only a recommender has."""

    recommend: str | None = _option(
        "Learn to recommend the values of this column, from a log with no label.", "COLUMN"
    )
    user: str | None = _option("Whom each row's item belongs to.", "COLUMN", flag="--for")
    repeats: bool | None = _option(
        "Whether a user's own items may be recommended.", shown_default="as the log suggests"
    )


@dataclass(frozen=True, kw_only=True)
class Choices:
    """All that a user has said of a training. What is None is as before, or is guessed."""

    item: str | None
    user: str | None
    time: str | None = None
    repeats: bool | None = None
    forget_after: int | None = None
    seed: int | None = None
    ignore: Sequence[str] = ()
    multi: Mapping[str, str] | None = None
