"""One training, as it was asked for."""

from dataclasses import KW_ONLY, dataclass

from manyhot.data.features.schema import Classes
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.progress import OnProgress, ignore_progress
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.training.options import TrainOptions


@dataclass(frozen=True)
class Job:
    """A log, the options for it, and who is to do the work.

    Attributes:
        valid: a log to stop early by, which is never learned.
        classes: given by a caller who knows them, with their types.
        partial: whether the log is one batch of many, to be learned once and as it stands.
    """

    log: Log
    options: TrainOptions
    valid: Log | None = None
    _: KW_ONLY
    classes: Classes | None = None
    partial: bool = False
    ranks: Ranks = SINGLE_PROCESS
    on_progress: OnProgress = ignore_progress

    def __post_init__(self) -> None:
        options = self.options
        if self.valid is not None and options.hold_out not in (None, "none"):
            raise InputError("--valid and --hold-out each choose the validation rows; give one")
        if options.searches_crosses and self.valid is None and options.hold_out == "none":
            raise InputError("--cross auto needs validation rows; drop --hold-out none")
        if self.ranks.size > 1 and options.device != "cpu":
            raise InputError("several ranks train on the CPU only; drop --device")
        if self.ranks.size > 1 and self.reads_a_stream:
            raise InputError("several ranks cannot share a stream; name files")

    @property
    def logs(self) -> list[Log]:
        return [self.log] if self.valid is None else [self.log, self.valid]

    @property
    def reads_a_stream(self) -> bool:
        return any(log.is_stream for log in self.logs)
