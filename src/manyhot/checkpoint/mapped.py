"""Open a part without copying it, so that processes share its memory."""

import json
import mmap
from pathlib import Path

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.manifest import MANIFEST, OUR_FILE, read_manifest
from manyhot.checkpoint.part import checksum_of
from manyhot.checkpoint.store import Checkpoint
from manyhot.errors import CheckpointError


def map_part(checkpoint: Checkpoint, group: str) -> dict[str, Array]:
    """The group's only part, checked and read-only. It outlives a save that replaces it."""
    (entry,) = read_manifest(checkpoint.directory)["groups"][group]
    if not OUR_FILE.fullmatch(entry["file"]):
        raise CheckpointError(
            f"{checkpoint.directory / MANIFEST} is damaged: it names a stray file"
        )
    path = checkpoint.directory / entry["file"]
    try:
        part = _map(path)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing, so the model is damaged") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise CheckpointError(f"{path} is damaged: its header does not fit its content") from None
    if checksum_of(part) != entry["checksum"]:
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    return part


def _map(path: Path) -> dict[str, Array]:
    """The safetensors library copies every array that it gives to NumPy."""
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(content[:8], "little")
    part = {}
    for name, layout in json.loads(content[8:start]).items():
        dtype = np.dtype(f"{layout['dtype'][0].lower()}{int(layout['dtype'][1:]) // 8}")
        first, last = layout["data_offsets"]
        flat = np.frombuffer(content, dtype, (last - first) // dtype.itemsize, start + first)
        part[name] = flat.reshape(layout["shape"])
    return part
