"""Each rank's share of a log, without the ranks themselves."""

import csv
import gzip
import io
from types import SimpleNamespace

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from logs import click_rows, csv_text, read, write

from manyhot.data.formats import parquet, text
from manyhot.data.formats.source import LocalFile
from manyhot.data.log import Log
from manyhot.data.selection import Layout, Selection
from manyhot.errors import InputError
from manyhot.models.losses import loss_of
from manyhot.training.rows.shares import RankShare

ROWS = [row | {"n": number} for number, row in enumerate(click_rows(900))]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(parquet, "_LEAST_ROWS_PER_RANK", 100)


def shares(path, size):
    ranks = (SimpleNamespace(rank=rank, size=size) for rank in range(size))
    return [RankShare(Log([path], threads=1), each, keep_order=True) for each in ranks]


def own_cells(share, names):
    blocks = share.blocks(Selection(names[0], None, names, labelled=False))
    return [[c.cell(row, name) for name in names] for c in blocks for row in range(len(c))]


@pytest.mark.parametrize("form", ["csv", "crlf", "gzip", "parquet", "vw"])
def test_ranks_take_turns_and_each_row_is_read_once(tmp_path, form):
    path = tmp_path / "log"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=50)
    elif form == "vw":
        write(path, "".join(f"1 |n {row['n']} |user {row['user']}\n" for row in ROWS))
    elif form == "crlf":
        write(path, "\ufeffA title\r\n" + csv_text(ROWS, lineterminator="\r\n"))
    else:
        write(path, gzip.compress(csv_text(ROWS).encode()) if form == "gzip" else ROWS)
    numbers = [[int(n) for (n,) in own_cells(share, ["n"])] for share in shares(path, 3)]
    assert sorted(np.concatenate(numbers)) == list(range(900))
    for own in numbers:
        assert np.abs(own - np.linspace(0, 900, len(own))).max() < 120
        runs = 1 + np.count_nonzero(np.diff(own) > 1)
        assert runs == 300 if form == "gzip" else runs < 20


@pytest.mark.parametrize("form", ["tsv", "csv", "jsonl", "parquet"])
def test_a_rank_reads_little_more_than_its_share_of_the_bytes(tmp_path, monkeypatch, form):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1 << 20)
    path, numbers = tmp_path / "log", np.arange(200_000)
    texts = np.frombuffer(np.random.default_rng(0).bytes(50 * len(numbers)).hex().encode(), "S100")
    frame = pl.DataFrame({"n": numbers, "x": pa.array(texts).cast(pa.string())})
    if form == "parquet":
        frame.write_parquet(path, row_group_size=10_000)
    elif form == "jsonl":
        frame.write_ndjson(path)
    else:
        frame.write_csv(path, separator="\t" if form == "tsv" else ",")
    counts = []

    class Counting(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

        def read(self, size):
            counts.append(len(content := super().read(size)))
            return content

    for method in ("open_unbuffered", "open_for_arrow"):
        monkeypatch.setattr(LocalFile, method, lambda _: Counting(path))
    layout, own_numbers = Layout("table", ("n", "x")), []
    for share in shares(path, 4):
        counts.clear()
        blocks = share.blocks(Selection("n", None, ["x"], layout=layout))
        own_numbers.append(np.concatenate([cells.numbers("n")[1] for cells in blocks]))
        assert 0.2 < sum(counts) / path.stat().st_size < 0.37
        assert (np.diff(own_numbers[-1]) > 0).all()
    np.testing.assert_array_equal(np.sort(np.concatenate(own_numbers)), numbers)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(
    st.lists(st.text('ab ,"\r\n', max_size=40), min_size=6, max_size=40),
    st.integers(16, 60),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_block_may_start_inside_quotes(tmp_path, monkeypatch, texts, block_bytes, quoting):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    out, rows = io.StringIO(), [[f"n{number}", f"x{cell}y"] for number, cell in enumerate(texts)]
    csv.writer(out, quoting=quoting).writerows([["n", "text"], *rows])
    path = write(tmp_path / "log", out.getvalue())
    found = [row for share in shares(path, 2) for row in own_cells(share, ["n", "text"])]
    assert sorted(found) == sorted(rows)


def test_a_fault_in_a_dealt_block_has_its_number_in_the_file(tmp_path):
    schema, _ = read(write(tmp_path / "clean", ROWS), label="click")
    path = write(tmp_path / "log", csv_text(ROWS) + "1,2\n")
    with pytest.raises(InputError, match="record 902: 2 cells"):
        for share in shares(path, 2):
            list(share.read(schema, loss_of(schema).label_reader(schema)))
