"""Arrow IPC and Parquet."""

import contextlib
from collections.abc import Sequence
from typing import IO, Any

import pyarrow as pa

from manyhot.serving.writers.writer import Writer, as_text

# Readers of Parquet are slow on small groups of rows.
_BYTES_PER_GROUP = 1 << 24


class ArrowWriter(Writer):
    def __init__(self, file: IO[bytes], columns: pa.Schema) -> None:
        super().__init__(file, columns)
        self._writer = self._open()
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with contextlib.closing(self._writer):
            if error is None:
                self._flush()

    def encode(self, arrays: Sequence[pa.Array]) -> pa.RecordBatch:
        named = zip(arrays, self._columns.names, strict=True)
        typed = [as_text(x, name) if x.type == pa.binary() else x for x, name in named]
        return pa.RecordBatch.from_arrays(typed, schema=self._columns)

    def write(self, block: pa.RecordBatch) -> None:
        self._waiting.append(block)
        self._waiting_bytes += block.nbytes
        if self._waiting_bytes >= _BYTES_PER_GROUP:
            self._flush()

    def _open(self) -> Any:
        return pa.ipc.new_file(self._file, self._columns)

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting = []
        self._waiting_bytes = 0


class ParquetWriter(ArrowWriter):
    def _open(self) -> Any:
        import pyarrow.parquet as pq  # Only this format pays for loading it.

        texts = [column.name for column in self._columns if column.type == pa.string()]
        return pq.ParquetWriter(self._file, self._columns, use_dictionary=texts)
