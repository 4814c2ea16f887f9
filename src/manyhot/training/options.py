"""The options of training. Those of columns and of the model's settings are inherited."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path

from manyhot.data.options import ColumnOptions, FeatureOptions, ThreadOptions
from manyhot.errors import InputError
from manyhot.models.kinds import DEFAULT_KIND, KINDS
from manyhot.models.settings import SettingOptions, check_rate
from manyhot.options import check_ranges, option
from manyhot.table.entry import CountFilterEntry

_pass_option = partial(option, panel="Passes")
_long_option = partial(option, panel="Long runs")


@dataclass(eq=False)
class LearningOptions(ThreadOptions, SettingOptions, FeatureOptions):
    """The options that the command and the estimators share.

    One left at None takes the default that suits the model and the other options.
    """

    model: str | None = option(
        f"One of {', '.join(KINDS)}. For a lower loss, try stack.",
        "NAME",
        panel="Model",
        choices=KINDS,
        shown_default=DEFAULT_KIND,
    )
    _: KW_ONLY
    loss: str | None = option(
        "logistic for two classes or rates, softmax for more, squared for any number, "
        "poisson for counts and amounts.",
        "NAME",
        panel="Model",
        shown_default="logistic",
    )
    device: str = option("Train a deep model on cpu or cuda.", "NAME", default="cpu", panel="Model")
    epochs: int | None = _pass_option(
        "At most N passes.", "N", shown_default="1 for linear; else until validation stops", least=1
    )
    hold_out: str | None = _pass_option(
        "Stop early by the loss on rows held out: random, time, time:COLUMN, group:COLUMN or none.",
        "HOW",
        shown_default="for several passes, time with a clock, else random",
        choices=("random", "time", "none"),
        takes_others=True,
    )
    refit: bool = _pass_option("Learn the held-out rows too, in the end.", default=True)
    shuffle: bool | None = _pass_option(
        "Shuffle the rows, or keep their order.", shown_default="whichever does no harm"
    )
    counts: bool | None = option(
        "Whether a weight counts equal rows.", shown_default="if they are grouped", panel="Columns"
    )
    negative_rate: float = _long_option("Learn from this share of the negatives.", "R", default=1.0)
    min_count: int | None = option(
        "Give an ID a weight at its N-th occurrence.", "N", panel="Model", least=0
    )


@dataclass(kw_only=True, eq=False)
class TrainOptions(LearningOptions, ColumnOptions):
    """All that decides which model comes of a log, checked."""

    start_from: Path | None = option(
        "Go on from this model. It may also be --out.", "DIR", flag="--from"
    )

    def __post_init__(self) -> None:
        check_ranges(self)
        self.check_columns()
        if self.hold_out is not None:
            parse_hold_out(self.hold_out)
        check_rate("--negative-rate", self.negative_rate)
        if self.min_count is not None:
            if self.entry is not None:
                raise InputError("--min-count is short for an --entry rule; give one of them")
            self.entry = str(CountFilterEntry(self.min_count))


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """How a training treats the folders that it reads and saves to."""

    overwrite: bool = option("Replace a model that --out holds.", default=False)
    again: bool = option("With --from, also learn files that the model has learned.", default=False)
    checkpoint_every: int | None = _long_option(
        "Save the work so far after every N rows.", "N", least=1
    )
    resume: bool = _long_option("Go on from this command's last checkpoint.", default=False)

    def __post_init__(self) -> None:
        check_ranges(self)


def parse_hold_out(text: str) -> tuple[str, str | None]:
    """The kind of hold-out, and its column."""
    kind, _, column = text.partition(":")
    if text not in ("random", "time", "none") and not (kind in ("time", "group") and column):
        raise InputError(
            f"--hold-out must be random, time, time:COLUMN, group:COLUMN or none, not {text!r}"
        )
    return kind, column or None
