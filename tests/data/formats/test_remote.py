"""URLs, against stores on this machine."""

import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from logs import assert_same_examples, click_rows, csv_text, printed, read, refusal, write
from stores import Store, serving

from manyhot.data.formats.chunks import Reading
from manyhot.data.formats.reader import read_chunks
from manyhot.data.formats.remote import _URL
from manyhot.data.formats.text import BLOCK_BYTES
from manyhot.data.log import Log
from manyhot.data.selection import Selection
from manyhot.errors import InputError

ROWS = click_rows(300)
TEXT = csv_text(ROWS).encode()


def zipped(content):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("day.csv", content)
    return out.getvalue()


OBJECTS = {
    "day 1.csv": TEXT,
    "day.csv.gz": gzip.compress(TEXT),
    "day.zip": zipped(TEXT),
    "day.parquet": pd.DataFrame(ROWS).to_parquet(),
    "parts/_SUCCESS": b"",
    "parts/country=DE/": b"",
    "parts/country=DE/part-0.csv": csv_text(ROWS[:100]).encode(),
    "parts/country=US/part-0.parquet": pd.DataFrame(ROWS[100:]).to_parquet(),
    "delta/_delta_log/0.json": b"{}",
    "delta/day=1/part-0.csv": TEXT,
    "delta/day=1/part-1.csv": TEXT,
    "iceberg/metadata/v1.metadata.json": b"{}",
    "iceberg/data/part-0.csv": TEXT,
    "running/part-0.csv": TEXT,
    "running/_temporary/0/part-1.csv": TEXT,
}


@pytest.fixture(scope="module")
def port():
    with serving() as port:
        Store(port, "s3").put(OBJECTS)
        yield port


@pytest.fixture(params=["s3", "gs"])
def store(request, port):
    return Store(port, request.param)


def long_text(blocks, letter="a"):
    count = blocks * BLOCK_BYTES // 100
    return b"y,x\n" + "".join(f"1,{letter}{n:096}\n" for n in range(count)).encode()


def row_counts(log, rank=0, ranks=1):
    reading = Reading(Selection("y", None), log.options, 1, rank, ranks)
    return (len(cells) for chunk in read_chunks(log.sources, reading) for cells in chunk.split())


@pytest.mark.parametrize("key", ["day 1.csv", "day.csv.gz", "day.zip", "day.parquet"])
def test_an_object_is_read_as_a_file_is(tmp_path, store, key):
    logs = write(tmp_path / "log", ROWS), store.url(key)
    assert_same_examples(*(read(log, label="click")[1] for log in logs))


def test_any_seeks_and_reads_give_the_bytes_of_a_file(store):
    random = np.random.default_rng(0)
    store.put({"noise": (content := random.bytes(3 * BLOCK_BYTES))})
    local = io.BytesIO(content)
    with Log([store.url("noise")]).sources[0].open_bytes() as remote:
        for _ in range(30):
            if random.random() < 0.5:
                position = int(random.integers(len(content) + BLOCK_BYTES))
                assert remote.seek(position) == local.seek(position)
            size = int(random.choice([1, 10_000, 2 * BLOCK_BYTES]))
            assert remote.read(size) == local.read(size)
            assert remote.tell() == local.tell()


def test_a_prefix_is_a_folder_with_its_columns_whether_or_not_it_is_marked(tmp_path, store):
    rows = [row | {"country": "DE" if n < 100 else "US"} for n, row in enumerate(ROWS)]
    logs = write(tmp_path / "log", rows), store.url("parts")
    assert_same_examples(*(read(log, label="click")[1] for log in logs))


def test_many_partitions_take_no_listing_each(store):
    store.put({f"many/day={day}/part-0.csv": TEXT for day in range(50)})
    assert len(Log([store.url("many")]).sources) == 50
    assert store.put({})["listings"] <= 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["delta"], "Delta Lake"),
        (["delta/day=1"], "Delta Lake"),
        (["delta/day=1/part-0.csv", "delta/day=1/part-1.csv"], "Delta Lake"),
        (["iceberg/data"], "Iceberg"),
        (["running"], "_temporary"),
    ],
)
def test_stale_and_unfinished_rows_are_refused(store, keys, cause):
    with pytest.raises(InputError, match=cause):
        Log([*map(store.url, keys)])


@pytest.mark.parametrize(("marker", "key"), [(b"", "hidden"), (b"", "hidden/"), (b"x", "hidden/")])
def test_an_object_hides_no_folder_of_its_name(store, marker, key):
    store.put({"hidden": marker, "hidden/a.csv": TEXT})
    assert len(read(store.url(key), label="click")[1]) == len(ROWS)


def test_a_key_that_arrow_cannot_open_is_named(store):
    store.put({"slashes/a.csv": TEXT, "slashes//b.csv": TEXT})
    with pytest.raises(InputError, match=r"cannot read \w+://logs/slashes//b\.csv"):
        read(store.url("slashes"), label="click")


@pytest.mark.parametrize("blocks", [1, 3, 4])
def test_an_object_that_is_replaced_while_it_is_read_is_refused(store, blocks):
    store.put({"changing": long_text(3)})
    counts = row_counts(Log([store.url("changing")]))
    next(counts)
    store.put({"changing": long_text(blocks, "b")})
    with pytest.raises(InputError, match="changing was replaced"):
        list(counts)


def test_parquet_that_is_replaced_while_it_is_read_is_refused(store):
    def parquet(x):
        return pd.DataFrame({"y": 1, "x": np.full(150_000, x)}).to_parquet(row_group_size=70_000)

    store.put({"changing": parquet(1)})
    counts = row_counts(Log([store.url("changing")]))
    next(counts)
    store.put({"changing": parquet(2)})
    with pytest.raises(InputError, match="changing was replaced"):
        list(counts)


def test_each_rank_fetches_about_its_share(store):
    store.put({"long": (text := long_text(16))})
    rows = 0
    for rank in range(4):
        rows += sum(row_counts(Log([store.url("long")]), rank, 4))
        # Of Google's store, Arrow asks all the rest, and hangs up when it has enough.
        assert store.put({})["sent"] < len(text) / 2 or store.scheme == "gs"
    assert rows == text.count(b"\n") - 1


@pytest.mark.parametrize(
    ("key", "cause"), [("transcoded", "Content-Encoding"), ("denied", "no storage.objects.get")]
)
def test_an_object_that_google_does_not_send_as_it_is_stored_is_refused(port, key, cause):
    (store := Store(port, "gs")).put({key: gzip.compress(TEXT)})
    with pytest.raises(InputError, match=f"{key}.*{cause}"):
        read(store.url(key), label="click")


def test_the_secret_is_neither_printed_nor_saved(tmp_path, port):
    url = Store(port, "s3").url
    training = "train", "--label", "click", "--out", tmp_path / "m"
    said = [
        refusal(*training, url("none.csv")),
        refusal(*training, url("day.parquet", user="other")),
        refusal(*training, url("delta")),
        printed(*training, url("day.parquet")),
    ]
    assert "s3://logs/none.csv: No such file" in said[0]
    assert "cannot read s3://logs/day.parquet" in said[1]
    assert "s3://logs/delta is a Delta Lake table" in said[2]
    saved = (x.read_text("latin-1") for x in (tmp_path / "m").rglob("*") if x.is_file())
    assert not any("Zq7x" in text for text in [*said, *saved])


def test_a_port_is_no_password():
    found = _URL.fullmatch("hdfs://master:8020/user/ann@corp/log.csv")
    assert found.group("login", "host", "path") == (None, "master:8020", "/user/ann@corp/log.csv")


def test_other_urls_are_refused_with_a_way_round(tmp_path):
    assert "pipe any other in" in refusal("train", "ftp://127.0.0.1/log", "--out", tmp_path / "m")
