"""One safetensors file of a checkpoint, with its checksum.

The safetensors library would do this at half the speed: it copies each array once more, and
waits for the disk with the GIL held. Its other writer leaves stray files when killed.
"""

import json
import math
import mmap
import os
from collections.abc import Iterable, Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from manyhot.arrays import Array
from manyhot.checkpoint.access import Access
from manyhot.errors import CheckpointError

Part = Mapping[str, Array]

_NUMBERS = ("I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "F32", "F64")
_TYPES = {name: np.dtype(f"{name[0].lower()}{int(name[1:]) // 8}") for name in _NUMBERS}
_TYPES["BOOL"] = np.dtype(bool)
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def write_part(path: Path, part: Part, access: Access) -> str:
    """Write the file and return its checksum."""
    # Widest first keeps every array aligned.
    names = sorted(part, key=lambda name: -part[name].itemsize)
    arrays = {name: np.asarray(part[name], order="C") for name in names}
    header, start = {}, 0
    for name, array in arrays.items():
        span = [start, start + array.nbytes]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
        start += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    pieces = [len(text).to_bytes(8, "little"), text, *map(_bytes_of, arrays.values())]
    write_durably(path, pieces, access)
    return checksum_of(arrays)


def read_part(path: Path, checksum: str, *, mapped: bool = False) -> dict[str, Array]:
    """`mapped` arrays are read-only, shared by processes, and outlive the file's deletion."""
    try:
        with path.open("rb") as file:
            part = _read_arrays(file, os.fstat(file.fileno()).st_size, mapped)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing, so the model is damaged") from None
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise CheckpointError(f"{path} is damaged: its header and contents disagree") from None
    if checksum_of(part) != checksum:
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    return part


def write_durably(path: Path, pieces: Iterable[Any], access: Access) -> None:
    try:
        with access.create(path) as file:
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


def _read_arrays(file: BufferedReader, size: int, mapped: bool) -> dict[str, Array]:
    """No size is believed until it is seen to fit in the file."""
    length = int.from_bytes(file.read(8), "little")
    header, part, end = json.loads(file.read(min(length, size))), {}, 0
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else None
    for name, entry in header.items():
        dtype, start = _TYPES[entry["dtype"]], end
        end += math.prod(map(int, entry["shape"])) * dtype.itemsize
        if entry["data_offsets"] != [start, end] or end > size:
            raise ValueError(name)
        if content is None:
            part[name] = np.empty(entry["shape"], dtype)
            file.readinto(_bytes_of(part[name]))
        else:
            flat = np.frombuffer(content, np.uint8, end - start, 8 + length + start)
            part[name] = flat.view(dtype).reshape(entry["shape"])
    if 8 + length + end != size:
        raise ValueError(size)
    return part


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
