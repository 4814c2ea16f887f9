"""One training as it was asked for, and the ranks that are to do it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta

from manyhot.data.features.schema import Classes
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.progress import OnProgress, ignore_progress
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.training.options import TrainOptions

# One rank may read for hours longer than another. One that dies is noticed at once.
_PATIENCE = timedelta(days=1)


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


@contextlib.contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """Join the other ranks that torchrun has started, if it has."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield SINGLE_PROCESS
        return
    import torch.distributed as dist  # One process does without torch where it can.

    from manyhot.distributed import init_process_group
    from manyhot.distributed.ranks import all_ranks

    init_process_group("gloo", _PATIENCE)
    yield all_ranks()
    dist.destroy_process_group()
