"""One safetensors file of a checkpoint, with its checksum."""

import json
import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file

from manyhot.arrays import Array
from manyhot.errors import CheckpointError

Part = Mapping[str, Array]


def write_part(path: Path, part: Part) -> str:
    """Write the file and return its checksum.

    Of the library's two writers, one copies every array and so doubles the time; the other
    ignores the umask and leaves stray files when killed.
    """
    # Widest first keeps every array aligned.
    names = sorted(part, key=lambda name: -part[name].itemsize)
    arrays = {name: np.asarray(part[name], order="C") for name in names}
    header, start = {}, 0
    for name, array in arrays.items():
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{array.itemsize * 8}"
        span = [start, start + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        start += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    write_durably(path, [len(text).to_bytes(8, "little"), text, *map(_bytes_of, arrays.values())])
    return checksum_of(arrays)


def read_part(path: Path, checksum: str) -> dict[str, Array]:
    try:
        _read_ahead(path)
        part = load_file(path)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing, so the model is damaged") from None
    except (SafetensorError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    if checksum_of(part) != checksum:
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    return part


def write_durably(path: Path, pieces: Iterable[Any]) -> None:
    try:
        with path.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = path.name
        raise


def checksum_of(part: Part) -> str:
    """XXH3, since CRC-32 would take as long as reading the file."""
    checksum = xxhash.xxh3_64()
    for name, array in sorted(part.items()):
        checksum.update(f"{name} {array.dtype.str} {array.shape}".encode())
        checksum.update(_bytes_of(array))
    return checksum.hexdigest()


def _read_ahead(path: Path) -> None:
    """The library would wait for the disk with the GIL held, and so stall the restoring thread."""
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    with path.open("rb") as file:
        mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ).close()


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
