"""Read Arrow's IPC format: a file, also called Feather, or a stream."""

from collections.abc import Generator, Iterable, Iterator
from typing import Any

import pyarrow as pa

from manyhot.data.formats.arrow import ArrowColumns, naming_damage, random_access
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.source import Content


def read_ipc_file(content: Content, reading: Reading) -> Iterator[Chunk]:
    source = content.source.name
    with naming_damage(source), random_access(content) as whole:
        schema = pa.ipc.open_file(whole).schema
        columns = ArrowColumns(schema, reading.selection, source)
        wanted = [*map(schema.get_field_index, columns.stored)]
        options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=reading.threads > 1)
        file = pa.ipc.open_file(whole, options=options)
        count = file.num_record_batches
        batches = ((file.get_batch(n), (n + 1) / count) for n in range(count))
        yield from _chunks(batches, columns, 0)


def read_ipc_stream(content: Content, reading: Reading) -> Iterator[Chunk]:
    source, done = content.source.name, 0
    stream: Any = content.stream
    # Streams may follow one another, as `cat` puts them, and Arrow stops at the first one's end.
    with naming_damage(source):
        while stream.peek(1):
            reader = pa.ipc.open_stream(stream)
            columns = ArrowColumns(reader.schema, reading.selection, source)
            batches = ((batch.select(columns.stored), 0.0) for batch in reader)
            done = yield from _chunks(batches, columns, done)


def _chunks(
    batches: Iterable[tuple[Any, float]], columns: ArrowColumns, done: int
) -> Generator[Chunk, None, int]:
    """Each batch comes with the share that is read after it. Returns `done` with these rows."""
    before = 0.0
    for table, after in _joined(batches, columns.block_rows):
        yield from columns.chunks(table, done, (before, after))
        before = after
        done += len(table)
    return done


def _joined(batches: Iterable[tuple[Any, float]], least_rows: int) -> Iterator[tuple[Any, float]]:
    """Tables of one long batch, or of several short ones."""
    waiting: list[Any] = []
    rows, share = 0, 0.0
    for batch, share in batches:
        # Arrow takes offsets as they are stored, and kernels would follow damaged ones anywhere.
        batch.validate(full=True)
        waiting.append(batch)
        rows += len(batch)
        if rows >= least_rows:
            yield pa.Table.from_batches(waiting), share
            waiting, rows = [], 0
    if rows:
        yield pa.Table.from_batches(waiting), share
