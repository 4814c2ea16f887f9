"""Find the files that a log's paths stand for, and the columns that their folders name."""

import itertools
import operator
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from manyhot.checkpoint.manifest import OUR_FILE, is_part_of_model
from manyhot.data.formats import markers
from manyhot.data.formats.listing import NAMES_COLUMN, Listing, LocalPath, Place, is_hidden
from manyhot.data.formats.source import STANDARD_INPUT, LocalFile, Source
from manyhot.errors import InputError

_SCHEME = re.compile(r"[a-z][a-z0-9]+://")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PACKED_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|lz4|zip)$")
_COMPARED_BYTES = 1 << 20
# Numbers in names are padded to this many digits, so that they sort by size.
_LONGEST_NUMBER = 20


@dataclass(frozen=True, eq=False)
class _Found:
    """A file.

    Attributes:
        folders: the names of all those above it.
        depth: how many of them lie within the path that was named.
        turn: how often that very path has been named so far.
    """

    source: Source
    folders: Sequence[str] = ()
    depth: int = 0
    turn: int = 1


def find_sources(paths: Sequence[str | os.PathLike[str]]) -> list[Source]:
    """A folder stands for the files in and below it, with part-2 before part-10.

    The same holds for several paths as for a folder's entries, since a shell makes the one of the
    other: a file with two names counts once, an empty one has no rows, and what `markers` knows to
    be stale or unfinished is refused. A file that is named alone is read as it is.

    A folder such as `country=US` gives its files a column. One that is part of a named path, and
    the same for all files, is there for a model that asks for it, but a new model passes it over.
    """
    found = _files([os.fspath(path) for path in paths])
    if len(found) > 1:
        for file in found:
            markers.check_finished(file.source.name)
            file.source.may_be_empty = not file.source.is_stream
        found = _without_packed_copies(_without_second_names(found))
    named = [_columns(file.folders) for file in found]
    inner = {key for x in found for key in _columns(x.folders[len(x.folders) - x.depth :])}
    keys = dict.fromkeys(key for columns in named for key in columns)
    offered = [key for key in keys if key in inner or len({x.get(key) for x in named} - {None}) > 1]
    for file, columns in zip(found, named, strict=True):
        file.source.folder_columns = dict.fromkeys(offered, "") | columns
        file.source.offered_columns = offered
    return [file.source for file in found]


def _files(paths: Sequence[str]) -> list[_Found]:
    found = []
    turns: Counter[str] = Counter()
    named_folders = []
    folders_of_files: dict[tuple[str, ...], Place] = {}
    for path in paths:
        if path == STANDARD_INPUT:
            found.append(_Found(LocalFile(path)))
            continue
        turns[path] += 1
        place = _place_of(path)
        content = place.content()
        if isinstance(content, Source):
            found.append(_Found(content, place.parts[:-1], 0, turns[path]))
            if len(paths) > 1:
                folders_of_files[place.parts[:-1]] = place.parent
            continue
        named_folders.append(place)
        within = list(_files_within(content, ()))
        if not within:
            raise InputError(f"the folder {content.name} holds no files with rows")
        for source, folders in within:
            found.append(_Found(source, (*place.parts, *folders), len(folders), turns[path]))
    markers.check_folders_of_files(folders_of_files.values())
    markers.check_folders_above([*named_folders, *folders_of_files.values()])
    return found


def _place_of(path: str) -> Place:
    if not _SCHEME.match(path):
        return LocalPath(path)
    # Arrow is slow to import, and local text does without it.
    from manyhot.data.formats.remote import RemotePath

    return RemotePath.of(path)


def _files_within(
    folder: Listing, below: tuple[str, ...]
) -> Iterator[tuple[Source, tuple[str, ...]]]:
    """Each file, with the folders that lead to it from the named one."""
    markers.check_folder(folder)
    # A model may have been saved among its own logs.
    has_model = any(map(OUR_FILE.fullmatch, folder.files))
    # In a store, one name can be both a file and a folder.
    for name in sorted(dict.fromkeys(folder.names), key=_natural_order):
        source = None if has_model and is_part_of_model(name) else folder.files.get(name)
        if source and source.size and not is_hidden(name, is_folder=False):
            markers.check_finished(source.name)
            yield source, below
        if name in folder.folders and not is_hidden(name, is_folder=True):
            yield from _files_within(folder.folders[name], (*below, name))


def _natural_order(name: str) -> tuple[list[str], str]:
    return [piece.zfill(_LONGEST_NUMBER) for piece in re.split(r"(\d+)", name)], name


def _without_second_names(files: list[_Found]) -> list[_Found]:
    """A link such as `latest` would have rows read twice. The file's own name is the one kept."""
    by_address = defaultdict(list)
    for file in files:
        by_address[file.source.address, file.turn].append(file)
    kept = {max(same, key=_likeness_to_address) for same in by_address.values()}
    return [file for file in files if file in kept]


def _likeness_to_address(file: _Found) -> int:
    """How many of the last parts of its path are no links."""
    address = file.source.address.split("/")
    named = [*file.folders, file.source.name.rpartition("/")[2]]
    are_alike = map(operator.eq, reversed(address), reversed(named))
    return sum(itertools.takewhile(bool, are_alike))


def _without_packed_copies(files: list[_Found]) -> list[_Found]:
    """Of `a.csv` and `a.csv.gz`, one is kept, unless they start with other rows."""
    by_stem: dict[Hashable, list[_Found]] = defaultdict(list)
    for file in files:
        if not file.source.is_stream:
            by_stem[_PACKED_SUFFIX.sub("", file.source.name), file.turn].append(file)
    copies = set()
    for alike in (alike for alike in by_stem.values() if len(alike) > 1):
        heads = {file: _head(file.source) for file in alike}
        # A plain file may have grown since it was packed, and is quicker to read.
        fullest, *others = sorted(alike, key=lambda x: (-len(heads[x]), len(x.source.name)))
        copies |= {file for file in others if heads[fullest].startswith(heads[file])}
    return [file for file in files if file not in copies]


def _head(source: Source) -> bytes:
    with source.open() as content:
        return content.stream.read(_COMPARED_BYTES)


def _columns(folders: Sequence[str]) -> dict[str, str]:
    pairs = (found.groups() for name in folders if (found := NAMES_COLUMN.fullmatch(name)))
    return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, value in pairs}
