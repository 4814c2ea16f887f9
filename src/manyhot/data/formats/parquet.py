"""Read Parquet."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow.parquet as pq

from manyhot.data.background import one_ahead
from manyhot.data.features.rules import Rule
from manyhot.data.formats.arrow import ArrowColumns, naming_damage, random_access
from manyhot.data.formats.chunks import Chunk, Reading, is_fair
from manyhot.data.formats.source import Content

# Decoding is about half of the work, so one thread at it keeps up with a few others.
_LEAST_THREADS_TO_DECODE_BY_COLUMN = 4
# A longer run of one column finds more of its dictionary in the cache, and takes more memory.
_BLOCKS_AT_ONCE = 4
_BUFFER_BYTES = 1 << 16
_MOST_DICTIONARY_BYTES = 60_000
# A smaller file is soon read, and dealing its rows keeps their order exactly.
_LEAST_ROWS_PER_RANK = 10_000


def read_parquet(content: Content, reading: Reading) -> Iterator[Chunk]:
    source = content.source.name
    with naming_damage(source), random_access(content) as whole:
        plain = pq.ParquetFile(whole)
        int96 = {column.path for column in plain.schema if column.physical_type == "INT96"}
        columns = ArrowColumns(plain.schema_arrow, reading.selection, source, int96=int96)
        # In nanoseconds, 9999-12-31 would wrap round to 1816.
        int96_unit = "us" if Rule.INT96_IN_UTC in reading.selection.rules else None
        # Without the first two settings the reader holds the whole file, or a whole row group. A
        # remote file is worth that, since it is then fetched in a few requests side by side.
        file = pq.ParquetFile(
            whole,
            pre_buffer=content.source.is_remote,
            buffer_size=0 if content.source.is_remote else _BUFFER_BYTES,
            metadata=plain.metadata,
            read_dictionary=_with_few_texts(plain, columns.stored),
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )
        # Some writers leave the footer's own count of rows at 0.
        counts = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        ranks = reading.ranks
        is_dealt = ranks > 1 and _can_deal(counts, ranks)
        groups = range(reading.rank, len(counts), ranks) if is_dealt else range(len(counts))
        before = [0, *itertools.accumulate(counts)]
        by_column = reading.threads >= _LEAST_THREADS_TO_DECODE_BY_COLUMN
        size = columns.block_rows * _BLOCKS_AT_ONCE

        def batches() -> Iterator[tuple[int, Any]]:
            for run in _runs(groups, counts, size):
                done = before[run[0]]
                for batch in file.iter_batches(size, run, columns.stored, by_column):
                    yield done, batch
                    done += len(batch)

        with contextlib.closing(one_ahead(batches(), reading.threads)) as decoded:
            for done, batch in decoded:
                shares = done / before[-1], (done + len(batch)) / before[-1]
                yield from columns.chunks(batch, done, shares, is_dealt=is_dealt)


def _with_few_texts(file: Any, names: list[str]) -> list[str]:
    """The columns whose dictionary is small, so that its codes are quicker to read than texts."""
    if not file.num_row_groups:
        return []
    group = file.metadata.row_group(0)
    # The file's schema also names the types that are stored as bytes, which must stay as they are.
    fields = (x for x in file.schema_arrow if str(x.type) in ("string", "large_string"))
    texts = {x.name for x in fields} & {*names}
    return [
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if chunk.path_in_schema in texts
        and chunk.has_dictionary_page
        and chunk.data_page_offset - chunk.dictionary_page_offset < _MOST_DICTIONARY_BYTES
    ]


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
