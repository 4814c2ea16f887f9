"""Generate rows shaped like Criteo's click log: 13 counts and 26 hexadecimal IDs.

The cardinalities are those of Criteo's 2014 challenge data. Labels follow a logistic model.
"""

import contextlib
import string
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import in_other_process

CARDINALITIES = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
COUNT_SCALES = (1, 3, 6, 4, 2500, 30, 4, 8, 40, 0.5, 1.5, 0.3, 4)
EMPTY_SHARES = (0.45, 0, 0.21, 0.22, 0.03, 0.22, 0.04, 0, 0.04, 0.45, 0.04, 0.77, 0.22)
SKEW = 1.01
_CHUNK = 250_000
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def chunks(rows: int, seed: int = 0) -> Iterator[pa.Table]:
    random = np.random.default_rng(seed)
    for start in range(0, rows, _CHUNK):
        size = min(_CHUNK, rows - start)
        logits, columns = np.full(size, -1.4), {}
        for number, (scale, empty) in enumerate(zip(COUNT_SCALES, EMPTY_SHARES, strict=True)):
            noise, missing = random.normal(size=size), random.random(size) < empty
            logits += np.where(missing, 0, noise * 0.15 * (-1) ** number)
            counts = (scale * np.exp(1.5 * noise)).astype(np.int64)
            columns[f"I{number + 1}"] = pa.array(counts, mask=missing)
        for number, cardinality in enumerate(CARDINALITIES):
            # The inverse of a power law's distribution function, cut off at the cardinality.
            tail = 1 - random.random(size) * (1 - (cardinality + 1.0) ** (1 - SKEW))
            ranks = (tail ** (1 / (1 - SKEW))).astype(np.uint32)
            names = (ranks + np.uint32(number << 24)) * np.uint32(2654435761)
            logits += (names / 2**32 - 0.5) * 0.7
            digits = _HEX[names[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15]
            columns[f"C{number + 1}"] = pa.array(digits.view("S8").ravel()).cast(pa.string())
        yield pa.table({"label": (random.logistic(size=size) < logits).astype(np.int8), **columns})


def write_logs(rows: int, seed: int = 0) -> dict[str, Path]:
    """The same rows as `tsv`, `parquet` and `vw` files. Files of an earlier call are reused."""
    paths = {kind: GENERATED / f"criteo-{rows}-{seed}.{kind}" for kind in ("tsv", "parquet", "vw")}
    finished = paths["tsv"].with_suffix(".finished")
    if not finished.exists():
        in_other_process(_write, paths, rows, seed)
        finished.touch()
    return paths


def _write(paths: dict[str, Path], rows: int, seed: int) -> None:
    with contextlib.ExitStack() as stack:
        tsv, vw = (stack.enter_context(paths[kind].open("wb")) for kind in ("tsv", "vw"))
        parquet = None
        for table in chunks(rows, seed):
            if parquet is None:
                parquet = stack.enter_context(pq.ParquetWriter(paths["parquet"], table.schema))
                tsv.write("\t".join(table.column_names).encode() + b"\n")
            parquet.write_table(table)
            cells = [column.cast(pa.string()).fill_null("") for column in table.columns]
            tsv.write(joined_lines(cells, "\t"))
            # A letter names the column, which is the shortest text that keeps columns apart.
            named = zip(string.ascii_letters, cells[1:], strict=False)
            tokens = [pc.binary_join_element_wise(letter, cell, "") for letter, cell in named]
            vw.write(
                joined_lines([pc.if_else(pc.equal(cells[0], "1"), "1 |", "-1 |"), *tokens], " ")
            )


def joined_lines(cells: list[pa.ChunkedArray], separator: str) -> bytes:
    return ("\n".join(pc.binary_join_element_wise(*cells, separator).to_pylist()) + "\n").encode()
