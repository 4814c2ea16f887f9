"""Read Parquet."""

import itertools
from collections.abc import Iterator
from functools import partial

from manyhot.data.formats.arrow_files import naming_damage, random_access, split_block
from manyhot.data.formats.chunks import Chunk, Reading, is_fair
from manyhot.data.formats.source import Content

# Decoding is about half of the work, so one thread at it keeps up with a few others.
_LEAST_THREADS_TO_DECODE_BY_COLUMN = 4
# A smaller file is soon read, and dealing its rows keeps their order exactly.
_LEAST_ROWS_PER_RANK = 10_000


def is_parquet(magic: bytes) -> bool:
    """After its magic word, Parquet goes on with a control byte where a header has none."""
    return magic.startswith(b"PAR1") and magic[4:5] < b" " and magic[4:5] not in b"\t\r\n"


def read_parquet(content: Content, reading: Reading) -> Iterator[Chunk]:
    # Arrow is slow to import, and text does without it.
    import pyarrow.parquet as pq

    from manyhot.data.formats.arrow import ArrowColumns

    source = content.source.name
    with naming_damage(source), random_access(content) as whole:
        # Without these two settings the reader holds the whole file, or a whole row group. A
        # remote file is worth that, since it is then fetched in a few requests side by side.
        buffering = {} if content.source.is_remote else {"buffer_size": 1 << 16}
        file = pq.ParquetFile(
            whole, pre_buffer=content.source.is_remote, page_checksum_verification=True, **buffering
        )
        columns = ArrowColumns(file.schema_arrow, reading.selection, source)
        # Some writers leave the footer's own count of rows at 0.
        counts = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        ranks = reading.ranks
        is_dealt = ranks > 1 and _can_deal(counts, ranks)
        groups = range(reading.rank, len(counts), ranks) if is_dealt else range(len(counts))
        before = [0, *itertools.accumulate(counts)]
        by_column = reading.threads >= _LEAST_THREADS_TO_DECODE_BY_COLUMN
        for run in _runs(groups, counts, columns.block_rows):
            done = before[run[0]]
            for block in file.iter_batches(columns.block_rows, run, columns.stored, by_column):
                share = (done + len(block)) / before[-1]
                yield Chunk(partial(split_block, block, columns, source, done + 1, share), is_dealt)
                done += len(block)


def _can_deal(counts: list[int], ranks: int) -> bool:
    loads = [sum(counts[rank::ranks]) for rank in range(ranks)]
    return min(loads) >= _LEAST_ROWS_PER_RANK and is_fair(loads)


def _runs(groups: range, counts: list[int], least_rows: int) -> Iterator[list[int]]:
    """Row groups to read at once: one each, unless they are small and follow one another."""
    run, rows = [], 0
    for group in groups:
        run.append(group)
        rows += counts[group]
        if rows >= least_rows or groups.step > 1 or group == groups[-1]:
            yield run
            run, rows = [], 0
