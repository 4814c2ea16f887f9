"""Write a table of results, in the format that its file's name says."""

import bz2
import contextlib
import gzip
import lzma
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from manyhot.errors import InputError
from manyhot.serving.writers.formats import (
    ArrowWriter,
    DelimitedWriter,
    JsonLinesWriter,
    ParquetWriter,
    Writer,
)

_NewWriter = Callable[[IO[bytes], pa.Schema], Writer]

_TEXT: dict[str, _NewWriter] = {
    ".csv": DelimitedWriter,
    ".tsv": partial(DelimitedWriter, separator=b"\t"),
    ".jsonl": JsonLinesWriter,
    ".ndjson": JsonLinesWriter,
    ".json": JsonLinesWriter,
}
_BINARY: dict[str, _NewWriter] = {
    ".parquet": ParquetWriter,
    ".pq": ParquetWriter,
    ".arrow": ArrowWriter,
    ".feather": ArrowWriter,
    ".ipc": ArrowWriter,
}
_PACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    # Digits gain a tenth from the usual level, in five times the time.
    ".gz": lambda file: gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0),
    ".bz2": lambda file: bz2.open(file, "wb"),  # noqa: SIM115
    ".xz": lambda file: lzma.open(file, "wb", preset=1),  # noqa: SIM115
    ".zst": lambda file: pa.CompressedOutputStream(file, "zstd"),
    ".lz4": lambda file: pa.CompressedOutputStream(file, "lz4"),
}
# Any other name gets CSV, which would be a lie under these.
_NOT_WRITTEN = (".avro", ".h5", ".npy", ".npz", ".orc", ".pkl", ".tar", ".xls", ".xlsx", ".zip")


@contextlib.contextmanager
def open_writer(file: IO[bytes], name: str, columns: pa.Schema) -> Iterator[Writer]:
    """A writer to `file`, in the format and compression that the endings of `name` say."""
    path = Path(name.lower())
    packer = _PACKERS.get(path.suffix)
    ending = Path(path.stem).suffix if packer else path.suffix
    if ending in _NOT_WRITTEN or (packer and ending in _BINARY):
        raise InputError(
            f"cannot write {name} in the format that its name says; end it in "
            ".csv, .tsv or .jsonl, which may be compressed, or in .parquet or .arrow"
        )
    with packer(file) if packer else contextlib.nullcontext(file) as packed:
        writer = (_TEXT | _BINARY).get(ending, DelimitedWriter)(packed, columns)
        with writer:
            yield writer
