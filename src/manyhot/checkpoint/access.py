"""Who may use a new file, so that saving never opens up what was private."""

import contextlib
import functools
import operator
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from manyhot.checkpoint.manifest import MANIFEST, is_part_of_model

_EVERYONE = 0o666
_OWNER = 0o600


@dataclass(frozen=True)
class Access:
    """The permissions of a new file.

    Attributes:
        mode: as for `os.open`, so the umask narrows it.
        owners: the user and group of a file that it replaces. It then gets that `mode` exactly.
    """

    mode: int = _EVERYONE
    owners: tuple[int, int] | None = None

    @staticmethod
    def replacing(paths: Iterable[Path]) -> "Access":
        """That of the most private of some files."""
        statuses = [path.stat() for path in paths]
        mode = functools.reduce(operator.and_, (stat.S_IMODE(x.st_mode) for x in statuses))
        return Access(mode, (statuses[0].st_uid, statuses[0].st_gid))

    @staticmethod
    def for_checkpoint(directory: Path, source: Path | None) -> "Access":
        """That of the checkpoint in `directory`, or else no wider than that in `source`."""
        if (directory / MANIFEST).exists():
            return Access.replacing(_files_of(directory))
        if source is not None and (source / MANIFEST).exists():
            return Access(Access.replacing(_files_of(source)).mode & _EVERYONE | _OWNER)
        return Access()

    def create(self, path: Path) -> IO[bytes]:
        file = open(path, "xb", opener=functools.partial(os.open, mode=self.mode))  # noqa: SIM115
        if self.owners is not None:
            user, group = self.owners
            # Only root may give a file away, and some file systems have no owners or modes.
            for owners in ((-1, group), (user, -1)):
                with contextlib.suppress(OSError):
                    os.fchown(file.fileno(), *owners)
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), self.mode)
        return file


def _files_of(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if is_part_of_model(path.name))
