"""Follow the model that a folder holds."""

import logging
import os
from pathlib import Path

from manyhot.checkpoint.manifest import is_part_of_model
from manyhot.errors import CheckpointError
from manyhot.models.scoring import ScoringModel
from manyhot.serving.server.scoring import ServedModel
from manyhot.wording import printable

_log = logging.getLogger(__name__)


class Published:
    """The latest sound model of a folder.

    A request takes `current` once, so one model answers all of it.

    Attributes:
        swaps, refusals: how many newer models it has taken, and refused.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._seen = self._listing()
        self.current = ServedModel(self._load())
        self.swaps = 0
        self.refusals = 0

    def refresh(self) -> None:
        """Take the folder's model if it is new. Any change of a file is a reason to try again."""
        listing = self._listing()
        if listing == self._seen:
            return
        self._seen = listing
        try:
            model = self._load()
            if model.digest == self.current.model.digest:
                return
            self.current = ServedModel(model)
        except Exception as error:  # Whatever is wrong with it, the old one goes on.
            self.refusals += 1
            reason = printable(str(error) if isinstance(error, CheckpointError) else repr(error))
            _log.warning("still serving %s, since %s", self.current.model.digest, reason)
        else:
            self.swaps += 1
            _log.info("now serving %s", model.digest)

    def _load(self) -> ScoringModel:
        # A link may be turned to another folder meanwhile.
        is_link = self._directory.is_symlink()
        return ScoringModel.load(self._directory.resolve() if is_link else self._directory)

    def _listing(self) -> set[tuple[int, int, int]]:
        try:
            with os.scandir(self._directory) as entries:
                found = [entry.stat() for entry in entries if is_part_of_model(entry.name)]
        except OSError:
            return set()
        return {(status.st_ino, status.st_size, status.st_ctime_ns) for status in found}
