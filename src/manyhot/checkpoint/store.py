"""Write and read a checkpoint folder, so that it always holds one whole checkpoint.

A checkpoint is JSON `state` and named groups of arrays. A group comes in parts, one file each,
so that a table is saved and loaded without a second copy of it in memory.
"""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from manyhot.arrays import Array
from manyhot.checkpoint.access import Access
from manyhot.checkpoint.locks import UNSUPPORTED, claimed, manifest_locked
from manyhot.checkpoint.manifest import (
    MANIFEST,
    OUR_FILE,
    digest_of,
    encode_manifest,
    read_manifest,
)
from manyhot.checkpoint.part import Part, read_part, write_durably, write_part
from manyhot.errors import CheckpointError
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.threads import map_in_order

Entries = dict[str, list[dict[str, Any]]]

_WRITERS, _READERS = 3, 2
_SHARE = "all ranks need one shared folder"


@dataclass
class RankParts:
    """One rank's parts of a group that every rank adds to. Other groups are rank 0's to write."""

    parts: Iterable[Part]

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)


class PartSource(Protocol):
    """Groups of parts that can be read. `name` says where they lie, for messages."""

    name: str

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        """All parts of the group, or those that one rank wrote."""


class Checkpoint:
    """An open checkpoint, as `read_checkpoint` gives it."""

    def __init__(self, directory: Path) -> None:
        manifest = read_manifest(directory)
        self.directory = directory
        self.name = str(directory)
        self.version: int = manifest["format_version"]
        self.digest = digest_of(manifest)
        self.state: dict[str, Any] = manifest["state"]
        self._groups: Entries = manifest["groups"]

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        entries = [entry for entry in self._groups[group] if shard in (None, entry["shard"])]
        if not all(OUR_FILE.fullmatch(entry["file"]) for entry in entries):
            raise CheckpointError(f"{self.directory / MANIFEST} is damaged: it names a stray file")

        def read(entry: dict[str, Any]) -> dict[str, Array]:
            return read_part(self.directory / entry["file"], entry["checksum"], mapped=mapped)

        yield from map_in_order(read, entries, _READERS)


@contextlib.contextmanager
def read_checkpoint(directory: Path, ranks: Ranks = SINGLE_PROCESS) -> Iterator[Checkpoint]:
    """Open a checkpoint, and keep a save from replacing it meanwhile."""
    opened: list[Checkpoint] = []
    with contextlib.ExitStack() as stack:

        def open_it() -> list[str]:
            if not directory.is_dir():
                raise CheckpointError(f"{directory} holds no saved model: it is not a folder")
            stack.enter_context(manifest_locked(directory, fcntl.LOCK_SH))
            opened.append(Checkpoint(directory))
            return _listed(opened[0]._groups)[:1]

        first_files = ranks.run_on_all("the start of a load", open_it, CheckpointError)
        if any(name != first_files[0] for name in first_files):
            raise CheckpointError(f"the ranks see different checkpoints in {directory}; {_SHARE}")
        yield opened[0]


def check_destination(directory: Path, *, replace: bool) -> None:
    """Raise now what `write_checkpoint` would refuse later."""
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise CheckpointError(f"cannot save to {directory}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise CheckpointError(f"cannot save to {directory}: {nearest} is not writable")
    if not (directory / MANIFEST).exists():
        return
    try:
        read_manifest(directory)
    except CheckpointError as error:
        raise CheckpointError(f"will not save over {directory}: {error}") from None
    if not replace:
        raise CheckpointError(f"{directory} already holds a model; pass --overwrite to replace it")


def write_checkpoint(
    directory: Path,
    state: Mapping[str, Any],
    groups: Mapping[str, Iterable[Part]],
    *,
    replace: bool,
    ranks: Ranks = SINGLE_PROCESS,
    source: Path | None = None,
) -> None:
    """Save atomically: a failure or a kill at any moment leaves the old checkpoint or the new.

    All `ranks` call this, and all raise if one fails. The `state` is that of rank 0,
    which alone locks the folder, deletes files and replaces the manifest. The files are as
    private as those that they replace or, in a new folder, as the checkpoint in `source`.
    """

    def run_on_all(stage: str, work: Callable[[], Any], *, leader_only: bool = False) -> list[Any]:
        def attempt() -> Any:
            try:
                return None if leader_only and ranks.rank else work()
            except OSError as error:
                raise CheckpointError(f"cannot save to {directory}: {error}") from None

        return ranks.run_on_all(f"the {stage} of a save", attempt, CheckpointError)

    with contextlib.ExitStack() as stack:

        def begin() -> tuple[str, int, tuple[int, int] | None]:
            stack.enter_context(claimed(directory))
            check_destination(directory, replace=replace)
            # What a killed save left may be all that keeps this one from fitting on the disk.
            _delete_unlisted(directory)
            stack.callback(_delete_unlisted, directory)
            access = Access.for_checkpoint(directory, source)
            return f"manyhot-{secrets.token_hex(8)}", access.mode, access.owners

        def finish() -> None:
            _commit(draft, state, written)
            stack.close()

        prefix, mode, owners = run_on_all("start", begin, leader_only=True)[0]
        draft = _Draft(directory, prefix, Access(mode, owners))
        own = {name: x for name, x in groups.items() if ranks.rank == 0 or isinstance(x, RankParts)}
        written = run_on_all("writing", lambda: _write_parts(draft, own, ranks.rank))
        run_on_all("end", finish, leader_only=True)


@dataclass(frozen=True)
class _Draft:
    """The files of a save that is under way. Their names start with `prefix`."""

    directory: Path
    prefix: str
    access: Access


def _write_parts(draft: _Draft, groups: Mapping[str, Iterable[Part]], rank: int) -> Entries:
    directory = draft.directory

    def write(numbered: tuple[int, tuple[str, Part]]) -> tuple[str, dict[str, Any]]:
        number, (group, part) = numbered
        path = directory / f"{draft.prefix}-{rank}-{number}.safetensors"
        checksum = write_part(path, part, draft.access)
        return group, {"file": path.name, "shard": rank, "checksum": checksum}

    if not directory.is_dir():
        raise CheckpointError(f"cannot save to {directory}: it is missing here; {_SHARE}")
    entries: Entries = {group: [] for group in groups}
    parts = ((group, part) for group in groups for part in groups[group])
    for group, entry in map_in_order(write, enumerate(parts), _WRITERS):
        entries[group].append(entry)
    return entries


def _commit(draft: _Draft, state: Mapping[str, Any], written: list[Entries]) -> None:
    directory = draft.directory
    groups = {name: [x for own in written for x in own.get(name, [])] for name in written[0]}
    for name in _listed(groups):
        if not (directory / name).exists():
            raise CheckpointError(f"cannot save to {directory}: rank 0 cannot see {name}; {_SHARE}")
    manifest = directory / f"{draft.prefix}-manifest"
    content = encode_manifest({"state": dict(state), "groups": groups})
    write_durably(manifest, [content], draft.access)
    with manifest_locked(directory, fcntl.LOCK_EX):
        _sync_names(directory)
        manifest.replace(directory / MANIFEST)
        _sync_names(directory)


def _listed(groups: Entries) -> list[str]:
    return [entry["file"] for entries in groups.values() for entry in entries]


def _delete_unlisted(directory: Path) -> None:
    """Drop the parts of replaced, failed and killed saves."""
    groups = read_manifest(directory)["groups"] if (directory / MANIFEST).exists() else {}
    listed = set(_listed(groups))
    for path in directory.iterdir():
        if OUR_FILE.fullmatch(path.name) and path.name not in listed:
            path.unlink()


def _sync_names(directory: Path) -> None:
    """A file system that cannot sync a folder, as many on a network cannot, keeps names itself."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
