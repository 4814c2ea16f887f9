"""Generate logs of several shapes, as tables and, where they can be, as Vowpal Wabbit's text."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.common.criteo_log import chunks, joined_lines

_CELLS_PER_CHUNK = 2_000_000
_HEX_PAIRS = np.array([b"%02x" % byte for byte in range(256)]).view(np.uint16)
_UUID_DIGITS = np.setdiff1d(np.arange(36), [8, 13, 18, 23])
_NEW_YEAR_2024, _SECONDS_IN_YEAR = 1_704_067_200, 366 * 86_400
_MOST_IN_LIST = 20

# A column of so many rows, and its effect on the logit.
Maker = Callable[[np.random.Generator, int], tuple[pa.Array, np.ndarray]]


def _ranks(random: np.random.Generator, rows: int, cardinality: int) -> np.ndarray:
    """Each is about as frequent as the inverse of its size."""
    return (cardinality ** random.random(rows)).astype(np.int64)


def ids(random: np.random.Generator, rows: int, cardinality: int) -> tuple[pa.Array, np.ndarray]:
    ranks = _ranks(random, rows, cardinality)
    return pc.binary_join_element_wise("k", pa.array(ranks).cast(pa.string()), ""), np.sin(ranks)


def uuids(random: np.random.Generator, rows: int) -> tuple[pa.Array, np.ndarray]:
    ranks = _ranks(random, rows, 1_000_000)
    bits = ranks.astype(np.uint64)[:, None] * np.uint64([0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93])
    text = np.full((rows, 36), ord("-"), np.uint8)
    text[:, _UUID_DIGITS] = _HEX_PAIRS[bits.view(np.uint8)].view(np.uint8)
    return pa.array(text.view("S36").ravel()).cast(pa.string()), np.sin(ranks)


def decimals(random: np.random.Generator, rows: int) -> tuple[pa.Array, np.ndarray]:
    noise = random.normal(size=rows)
    return pa.array(np.exp(noise + 1).round(4)), noise


def times(random: np.random.Generator, rows: int) -> tuple[pa.Array, np.ndarray]:
    seconds = _NEW_YEAR_2024 + random.integers(_SECONDS_IN_YEAR, size=rows)
    return pa.array(seconds, pa.timestamp("s")), np.sin(seconds // 3600 % 24)


def lists(random: np.random.Generator, rows: int) -> tuple[pa.Array, np.ndarray]:
    offsets = np.append(0, random.integers(1, _MOST_IN_LIST, rows).cumsum()).astype(np.int32)
    values, effects = ids(random, offsets[-1], 100_000)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, values), "|"), effects[offsets[:-1]]


def _some_ids(count: int, most: int = 1_000_000) -> list[Maker]:
    return [partial(ids, cardinality=int(x)) for x in np.geomspace(10, most, count)]


@dataclass(frozen=True)
class Shape:
    """Without `columns`, the rows are those of `criteo_log`."""

    rows: int
    suffix: str
    columns: tuple[Maker, ...] = ()
    options: tuple[str, ...] = ()
    has_peer: bool = True

    @property
    def is_frame(self) -> bool:
        return self.suffix.endswith(".parquet")

    def paths(self, folder: Path) -> tuple[Path, Path]:
        """Of the table, and of the peer's text."""
        table = folder / f"{self.rows}-{self.suffix}"
        return table, table.with_name(table.name.replace(".csv", ".vw").replace(".parquet", ""))


SHAPES = {
    "5-columns": Shape(6_000_000, "narrow.csv", (*_some_ids(5),)),
    "500-columns": Shape(100_000, "wide.csv", (*_some_ids(500, 10_000),)),
    "long-ids": Shape(1_500_000, "uuids.csv", (uuids,) * 10),
    "decimals": Shape(1_500_000, "decimals.csv", (decimals,) * 20),
    "timestamps": Shape(3_000_000, "times.csv", (times,) * 3 + (*_some_ids(3),), has_peer=False),
    "lists": Shape(
        1_500_000,
        "lists.csv",
        (lists,) * 3 + (*_some_ids(3),),
        tuple(f"--multi=c{number}:|" for number in range(3)),
    ),
    "gzip": Shape(1_000_000, "criteo.csv.gz"),
    "DataFrame": Shape(1_000_000, "criteo.parquet", has_peer=False),
}


def write_shape(name: str, folder: Path) -> None:
    """Files of an earlier call are reused."""
    shape = SHAPES[name]
    path, peer_path = shape.paths(folder)
    finished = path.with_name(path.name + ".finished")
    if finished.exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if shape.is_frame:
        pq.write_table(pa.concat_tables(_tables(shape)), path)
    else:
        with contextlib.ExitStack() as stack:
            # Arrow compresses by the name.
            table_file = stack.enter_context(pa.output_stream(path))
            peer_file = shape.has_peer and stack.enter_context(pa.output_stream(peer_path))
            for number, table in enumerate(_tables(shape)):
                if number == 0:
                    table_file.write(",".join(table.column_names).encode() + b"\n")
                table_file.write(joined_lines([*map(_texts, table.columns)], ","))
                if shape.has_peer:
                    peer_file.write(_peer_lines(table))
    finished.touch()


def _tables(shape: Shape) -> Iterator[pa.Table]:
    if not shape.columns:
        yield from chunks(shape.rows)
        return
    random, step = np.random.default_rng(0), _CELLS_PER_CHUNK // len(shape.columns)
    for start in range(0, shape.rows, step):
        rows = min(step, shape.rows - start)
        columns, effects = zip(*(make(random, rows) for make in shape.columns), strict=True)
        labels = random.logistic(size=rows) < sum(effects) / len(effects) ** 0.5 - 1
        named = {f"c{number}": column for number, column in enumerate(columns)}
        yield pa.table({"label": labels.astype(np.int8), **named})


def _peer_lines(table: pa.Table) -> bytes:
    """A namespace for each column. Decimals are values, and all else is an ID."""
    cells = [pc.if_else(pc.equal(table["label"], 1), "1", "-1")]
    for number, column in enumerate(table.columns[1:]):
        start = f"|{number} " + ("x:" if pa.types.is_floating(column.type) else "")
        tokens = pc.replace_substring(_texts(column), "|", " ")
        cells.append(pc.binary_join_element_wise(start, tokens, ""))
    return joined_lines(cells, " ")


def _texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.string()).fill_null("")
