"""What lies in a folder, on a disk or in a store. `folders` says which of it is read."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from manyhot.data.formats.source import LocalFile, Source
from manyhot.errors import InputError

# As Hive names a partition.
NAMES_COLUMN = re.compile(r"([^=.][^=]*)=(.*)")


@dataclass
class Listing:
    """The entries of a folder, by name. What `is_hidden` is there, but may have been left empty.

    Attributes:
        name: what messages call the folder.
    """

    name: str
    files: dict[str, Source | None] = field(default_factory=dict)
    folders: dict[str, "Listing"] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.files, *self.folders]


class Place(Protocol):
    """A path that a user has named, or a folder above one."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The names that lead to it from the root."""

    @property
    def parent(self) -> "Place": ...

    def content(self) -> Source | Listing:
        """The file, or all that is in and below the folder."""

    def glance(self, folders: dict[str, bool]) -> Listing:
        """A folder's names, as far as they are quick to get and the user may see them.

        It has at least those of `folders` that exist, with their own names where that says so.
        """


def is_hidden(name: str, *, is_folder: bool) -> bool:
    """The rule of Hadoop and Arrow, which leaves out markers and checksums."""
    is_partition = is_folder and NAMES_COLUMN.fullmatch(name)
    return name.startswith((".", "_")) and not is_partition


@dataclass(frozen=True)
class LocalPath:
    """A `Place` on a disk."""

    path: str

    @property
    def parts(self) -> tuple[str, ...]:
        return Path(self.path).absolute().parts

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(str(Path(self.path).absolute().parent))

    def content(self) -> Source | Listing:
        # Whatever is wrong with a path is told when it is opened as a file.
        if not os.path.isdir(self.path):  # noqa: PTH112
            return LocalFile(self.path)
        return _walk(Path(self.path), ())

    def glance(self, folders: dict[str, bool]) -> Listing:
        listing = _names_in(Path(self.path))
        for name in listing.names:
            if folders.get(name):
                listing.folders[name] = _names_in(Path(self.path, name))
        return listing


def _names_in(folder: Path) -> Listing:
    try:
        return Listing(str(folder), dict.fromkeys(x.name for x in folder.iterdir()))
    except OSError:
        return Listing(str(folder))


def _walk(folder: Path, above: tuple[Path, ...]) -> Listing:
    """Links are followed, but for one that leads back to a folder `above`."""
    listing = Listing(str(folder))
    if (real := folder.resolve()) in above:
        return listing
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    for entry in entries:
        path, is_folder = folder / entry.name, entry.is_dir()
        if is_hidden(entry.name, is_folder=is_folder):
            listing.files[entry.name] = None
        elif is_folder:
            listing.folders[entry.name] = _walk(path, (*above, real))
        else:
            listing.files[entry.name] = LocalFile(str(path))
    return listing
