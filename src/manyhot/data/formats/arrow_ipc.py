"""Read Arrow's IPC format: a file, also called Feather, or a stream."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

from manyhot.data.formats.arrow_files import naming_damage, random_access, split_block
from manyhot.data.formats.chunks import Chunk, Reading
from manyhot.data.formats.source import Content


def is_ipc_file(magic: bytes) -> bool:
    return magic.startswith(b"ARROW1\0\0")


def is_ipc_stream(magic: bytes) -> bool:
    return magic.startswith(b"\xff\xff\xff\xff")


def read_ipc_file(content: Content, reading: Reading) -> Iterator[Chunk]:
    # Arrow is slow to import, and text does without it.
    import pyarrow as pa

    from manyhot.data.formats.arrow import ArrowColumns

    source = content.source.name
    with naming_damage(source), random_access(content) as whole:
        schema = pa.ipc.open_file(whole).schema
        columns = ArrowColumns(schema, reading.selection, source)
        wanted = [*map(schema.get_field_index, columns.stored)]
        options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=reading.threads > 1)
        file = pa.ipc.open_file(whole, options=options)
        count = file.num_record_batches
        batches = ((file.get_batch(n), n / count, (n + 1) / count) for n in range(count))
        yield from _chunks(batches, columns, source, 0)


def read_ipc_stream(content: Content, reading: Reading) -> Iterator[Chunk]:
    import pyarrow as pa

    from manyhot.data.formats.arrow import ArrowColumns

    source, done = content.source.name, 0
    stream: Any = content.stream
    # Streams may follow one another, as `cat` puts them, and Arrow stops at the first one's end.
    with naming_damage(source):
        while stream.peek(1):
            reader = pa.ipc.open_stream(stream)
            columns = ArrowColumns(reader.schema, reading.selection, source)
            batches = ((batch.select(columns.stored), 0.0, 0.0) for batch in reader)
            done = yield from _chunks(batches, columns, source, done)


def _chunks(
    batches: Iterable[tuple[Any, float, float]], columns: Any, source: str, done: int
) -> Generator[Chunk, None, int]:
    """Cut long batches and join short ones. Each comes with the shares read before and after it.

    Returns the number of rows, with those `done` before.
    """
    import pyarrow as pa

    waiting: list[Any] = []
    rows, share = 0, 0.0

    def chunk() -> Chunk:
        block = pa.Table.from_batches(waiting)
        return Chunk(partial(split_block, block, columns, source, done + 1, share))

    for batch, before, after in batches:
        # Arrow takes offsets as they are stored, and kernels would follow damaged ones anywhere.
        batch.validate(full=True)
        for start in range(0, len(batch), columns.block_rows):
            waiting.append(piece := batch.slice(start, columns.block_rows))
            rows += len(piece)
            share = before + (after - before) * (start + len(piece)) / len(batch)
            if rows >= columns.block_rows:
                yield chunk()
                waiting, rows, done = [], 0, done + rows
    if rows:
        yield chunk()
    return done + rows
