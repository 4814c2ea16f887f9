"""Write and read a checkpoint folder, so that it always holds one whole checkpoint.

A checkpoint is JSON `state` and named groups of arrays. A group comes in parts, one file each,
so that a table is saved and loaded without a second copy of it in memory.
"""

import contextlib
import fcntl
import os
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from manyhot.arrays import Array
from manyhot.checkpoint.manifest import MANIFEST, OUR_FILE, encode_manifest, read_manifest
from manyhot.checkpoint.part import Part, read_part, write_durably, write_part
from manyhot.errors import CheckpointError

_WRITERS = 3


class Checkpoint:
    """An open checkpoint, as `read_checkpoint` gives it."""

    def __init__(self, directory: Path) -> None:
        manifest = read_manifest(directory)
        self.directory = directory
        self.state: dict[str, Any] = manifest["state"]
        self._groups: dict[str, list[dict[str, Any]]] = manifest["groups"]

    def parts(self, group: str) -> Iterator[dict[str, Array]]:
        for entry in self._groups[group]:
            if not OUR_FILE.fullmatch(entry["file"]):
                raise CheckpointError(
                    f"{self.directory / MANIFEST} is damaged: it names a stray file"
                )
            yield read_part(self.directory / entry["file"], entry["checksum"])


@contextlib.contextmanager
def read_checkpoint(directory: Path) -> Iterator[Checkpoint]:
    """Open a checkpoint, and keep a save from replacing it meanwhile."""
    if not directory.is_dir():
        raise CheckpointError(f"{directory} holds no saved model: it is not a folder")
    with _locked(directory, fcntl.LOCK_SH):
        yield Checkpoint(directory)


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
) -> None:
    """Save atomically: a failure or a kill at any moment leaves the old checkpoint or the new."""
    directory.mkdir(parents=True, exist_ok=True)
    with _locked(directory, fcntl.LOCK_EX) as descriptor:
        check_destination(directory, replace=replace)
        prefix = f"manyhot-{secrets.token_hex(8)}"
        try:
            entries = _write_parts(directory, prefix, groups)
            draft = directory / f"{prefix}-manifest"
            write_durably(draft, [encode_manifest({"state": dict(state), "groups": entries})])
            os.fsync(descriptor)
            draft.replace(directory / MANIFEST)
            os.fsync(descriptor)
        except OSError as error:
            raise CheckpointError(f"cannot save to {directory}: {error}") from None
        finally:
            _delete_unlisted(directory)


def _write_parts(
    directory: Path, prefix: str, groups: Mapping[str, Iterable[Part]]
) -> dict[str, list[dict[str, Any]]]:
    written: dict[str, list[Future[dict[str, Any]]]] = {group: [] for group in groups}
    running: deque[Future[dict[str, Any]]] = deque()
    parts = ((group, part) for group in groups for part in groups[group])
    with ThreadPoolExecutor(_WRITERS) as pool:
        for number, (group, part) in enumerate(parts):
            if len(running) == _WRITERS:
                running.popleft().result()
            path = directory / f"{prefix}-{number}.safetensors"
            running.append(pool.submit(_write_part, path, part))
            written[group].append(running[-1])
    return {group: [future.result() for future in written[group]] for group in groups}


def _write_part(path: Path, part: Part) -> dict[str, Any]:
    return {"file": path.name, "checksum": write_part(path, part)}


def _delete_unlisted(directory: Path) -> None:
    """Drop the parts of replaced, failed and killed saves."""
    groups = read_manifest(directory)["groups"] if (directory / MANIFEST).exists() else {}
    listed = {entry["file"] for entries in groups.values() for entry in entries}
    for path in directory.iterdir():
        if OUR_FILE.fullmatch(path.name) and path.name not in listed:
            path.unlink()


@contextlib.contextmanager
def _locked(directory: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        os.close(descriptor)
