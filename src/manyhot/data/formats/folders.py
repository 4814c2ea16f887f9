"""Find the files that a log's paths stand for, and the columns that their folders name."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from manyhot.data.formats.remote import RemotePath, is_url
from manyhot.data.formats.source import STANDARD_INPUT, LocalFile, Source
from manyhot.errors import InputError

# A table with a log of its own keeps deleted and unfinished rows among its files. Each pattern is
# for a name in its folder, and perhaps one in that.
_TABLE_FORMATS = {
    "a Delta Lake table": ("_delta_log", None),
    "a Hudi table": (r"\.hoodie", None),
    "an Iceberg table": ("metadata", r".*\.metadata\.json(\.gz)?"),
    "a Paimon table": ("snapshot", r"snapshot-\d+"),
    "a Lance table": ("_versions", None),
    "a DuckLake table": (r"ducklake-.*\.parquet", None),
    "a transactional Hive table": (r"(delete_)?delta_\d{7}_\d{7}.*", None),
    "the output of a Spark stream": ("_spark_metadata", None),
}
_NAMES_COLUMN = re.compile(r"([^=.][^=]*)=(.*)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Place(Protocol):
    """A file or a folder, as `pathlib` or `RemotePath` gives it."""

    @property
    def name(self) -> str: ...
    @property
    def parts(self) -> tuple[str, ...]: ...
    @property
    def parent(self) -> "Place": ...
    def is_dir(self) -> bool: ...
    def iterdir(self) -> Iterator["Place"]: ...


@dataclass(frozen=True)
class _Found:
    """A file, and how many of the folders above it lie within the path that was named."""

    source: Source
    folders: Sequence[str]
    depth: int


def find_sources(paths: Sequence[str | os.PathLike[str]]) -> list[Source]:
    """A folder stands for the files in and below it, with part-2 before part-10.

    A folder such as `country=US` gives its files a column. One that is part of a named path, and
    the same for all files, is there for a model that asks for it, but a new model passes it over.
    """
    found = [file for path in paths for file in _files(os.fspath(path))]
    named = [_columns(file.folders) for file in found]
    inner = {key for x in found for key in _columns(x.folders[len(x.folders) - x.depth :])}
    keys = dict.fromkeys(key for columns in named for key in columns)
    offered = [key for key in keys if key in inner or len({x.get(key) for x in named} - {None}) > 1]
    for file, columns in zip(found, named, strict=True):
        file.source.folder_columns = dict.fromkeys(offered, "") | columns
        file.source.offered_columns = offered
    return [file.source for file in found]


def _files(path: str) -> list[_Found]:
    if path == STANDARD_INPUT:
        return [_Found(LocalFile(path), (), 0)]
    place: Place = RemotePath.of(path) if is_url(path) else Path(path)
    if not _is_folder(place):
        source = place.source() if isinstance(place, RemotePath) else LocalFile(path)
        return [_Found(source, _folders_above(place), 0)]
    _refuse_part_of_table(place)
    files = []
    for part in _without_second_names(list(_parts(place))):
        source = part.source() if isinstance(part, RemotePath) else LocalFile(str(part))
        if source.size:
            depth = len(part.parts) - len(place.parts) - 1
            files.append(_Found(source, _folders_above(part), depth))
    if not files:
        raise InputError(f"the folder {place} holds no files with rows")
    return files


def _without_second_names(files: list[Place]) -> list[Place]:
    """A link such as `latest.csv` to another of the files would have its rows read twice."""
    links = {x: os.path.realpath(x) for x in files if isinstance(x, Path) and x.is_symlink()}
    if not links:
        return files
    present = {os.path.realpath(x) for x in files if isinstance(x, Path) and x not in links}
    repeated: set[Place] = {link for link, target in links.items() if target in present}
    return [file for file in files if file not in repeated]


def _is_folder(place: Place) -> bool:
    """Whatever is wrong with a local path is told when it is opened as a file."""
    return os.path.isdir(place) if isinstance(place, Path) else place.is_dir()  # noqa: PTH112


def _folders_above(file: Place) -> Sequence[str]:
    return (file.absolute() if isinstance(file, Path) else file).parts[:-1]


def _columns(folders: Sequence[str]) -> dict[str, str]:
    pairs = (found.groups() for name in folders if (found := _NAMES_COLUMN.fullmatch(name)))
    return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def _parts(folder: Place) -> Iterator[Place]:
    def natural(place: Place) -> list[str]:
        return [piece.zfill(20) for piece in re.split(r"(\d+)", place.name)]

    entries = list(folder.iterdir())
    _refuse_table(folder, entries)
    entries = [entry for entry in entries if not _is_hidden(entry)]
    if any(entry.name.endswith(".safetensors") for entry in entries):
        return  # A model saved among its own logs.
    for entry in sorted(entries, key=natural):
        yield from _parts(entry) if entry.is_dir() else [entry]


def _is_hidden(entry: Place) -> bool:
    """Hadoop's rule leaves out markers and checksums."""
    is_column = _NAMES_COLUMN.fullmatch(entry.name) and entry.is_dir()
    return entry.name.startswith((".", "_")) and not is_column


def _refuse_part_of_table(folder: Place) -> None:
    """A partition is as stale as its table, and Iceberg keeps them all in `data`."""
    above = folder.absolute() if isinstance(folder, Path) else folder
    while _NAMES_COLUMN.fullmatch(above.name) or above.name == "data":
        above = above.parent
        try:
            _refuse_table(above, list(above.iterdir()))
        except OSError:
            return  # The user may read this partition alone.


def _refuse_table(folder: Place, entries: list[Place]) -> None:
    for kind, (outer, inner) in _TABLE_FORMATS.items():
        for entry in (entry for entry in entries if re.fullmatch(outer, entry.name)):
            within = entry.iterdir() if inner and entry.is_dir() else ()
            if inner is None or any(re.fullmatch(inner, x.name) for x in within):
                raise InputError(
                    f"{folder} is {kind}, whose files also hold rows that its own log has "
                    "deleted or replaced; export its present rows as Parquet"
                )
