"""Follow the model that a folder holds.

The folder's own files are never mapped: whoever rewrote one, as `cp` does, would kill the process.
"""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from manyhot.checkpoint.manifest import is_part_of_model
from manyhot.errors import CheckpointError
from manyhot.models.saved import open_model
from manyhot.models.storage import ReplacedParts
from manyhot.recommending import holds_recommender
from manyhot.recommending.saved import load as load_recommender
from manyhot.serving.server.recommending import ServedRecommender
from manyhot.serving.server.scoring import ServedModel
from manyhot.wording import printable

Service = ServedModel | ServedRecommender

_log = logging.getLogger(__name__)


class Published:
    """The latest sound model of a folder.

    A request takes `current` once, so one model answers all of it.

    Attributes:
        swaps, refusals: how many newer models it has taken, and refused.
    """

    def __init__(self, directory: Path, copies: Path | None = None) -> None:
        """Processes that have the same folder of `copies` share the memory of an export."""
        self._directory = directory
        self._copies = copies
        self._seen = self._listing()
        self.current = self._load()
        self.swaps = 0
        self.refusals = 0

    def refresh(self) -> None:
        """Take the folder's model if it is new. Any change of a file is a reason to try again."""
        listing = self._listing()
        if listing == self._seen:
            return
        self._seen = listing
        try:
            found = self._load()
        except Exception as error:  # Whatever is wrong with it, the old one goes on.
            self.refusals += 1
            reason = printable(str(error) if isinstance(error, CheckpointError) else repr(error))
            _log.warning("still serving %s, since %s", self.current.digest, reason)
            return
        if found.digest != self.current.digest:
            self.current = found
            self.swaps += 1
            _log.info("now serving %s", found.digest)

    def _load(self) -> Service:
        # A link may be turned to another folder meanwhile.
        is_link = self._directory.is_symlink()
        directory = self._directory.resolve() if is_link else self._directory
        if holds_recommender(directory):
            return ServedRecommender(load_recommender(directory))
        with open_model(directory) as saved:
            if self._copies and saved.state.export:
                # Without room for a copy, each worker reads the export for itself.
                with (
                    contextlib.suppress(OSError, CheckpointError),
                    _only_copy(directory, self._copies / str(saved.digest)) as copy,
                    open_model(copy) as shared,
                ):
                    return ServedModel(shared)
            unmapped = {group: partial(saved.source.parts, group) for group in saved.state.tables}
            return ServedModel(replace(saved, source=ReplacedParts(saved.source, unmapped)))

    def _listing(self) -> set[tuple[int, int, int]]:
        try:
            with os.scandir(self._directory) as entries:
                found = [entry.stat() for entry in entries if is_part_of_model(entry.name)]
        except OSError:
            return set()
        return {(status.st_ino, status.st_size, status.st_ctime_ns) for status in found}


@contextlib.contextmanager
def _only_copy(directory: Path, copy: Path) -> Iterator[Path]:
    """The first process to ask makes it, and deletes the others. Their mappings outlive that."""
    with (copy.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not copy.exists():
                for older in filter(Path.is_dir, copy.parent.iterdir()):
                    shutil.rmtree(older)
                copy.mkdir()
                for path in directory.iterdir():
                    if is_part_of_model(path.name):
                        shutil.copyfile(path, copy / path.name)
            yield copy
        except Exception:
            shutil.rmtree(copy, ignore_errors=True)
            raise
