import bz2
import gzip
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import assert_same_examples, click_rows, predictions, printed, read, write

from manyhot.data.log import Log
from manyhot.errors import InputError

# The column of the folders comes last, and its values are in the order of their names.
FOLDERS = {"a b": "a%20b", "café": "café", "news": "news", "": "__HIVE_DEFAULT_PARTITION__"}
ROWS = [
    {name: row[name] for name in ("click", "user", "price", "site")}
    for row in sorted(click_rows(200), key=lambda row: row["site"] or "z")
]


def partitioned(folder, form="csv", key="site"):
    for value, name in FOLDERS.items():
        (inner := folder / f"{key}={name}").mkdir(parents=True)
        rows = [
            {k: v for k, v in row.items() if k != "site"} for row in ROWS if row["site"] == value
        ]
        if form == "csv":
            write(inner / "part-0.csv", rows)
        else:
            pq.write_table(pa.Table.from_pylist(rows), inner / "part-0.parquet")
    write(folder / "_SUCCESS", "x")
    return folder


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize("key", ["site", "_site"])
def test_folders_give_columns_however_they_are_named(tmp_path, form, key):
    clean = read(write(tmp_path / "clean.csv", ROWS), label="click")[1]
    folder = partitioned(tmp_path / "run=7" / "log", form, key)
    partitions = [folder / f"{key}={name}" for name in FOLDERS.values()]
    for paths in ([folder], partitions, [f"file://{folder}"]):
        schema, batch = read(*paths, label="click")
        assert schema.names == ["user", "price", key]
        assert_same_examples(clean, batch)


def test_a_model_finds_its_column_in_a_path_or_in_a_file(tmp_path):
    folder, model = partitioned(tmp_path / "log"), tmp_path / "model"
    printed("train", folder, "--label", "click", "--out", model)
    plain = write(tmp_path / "plain.csv", [row for row in ROWS if row["site"] == "news"])
    one_part = folder / "site=news" / "part-0.csv"
    assert (predictions(model, one_part) == predictions(model, plain)).all()


def test_the_label_may_be_a_folder_and_a_files_own_column_wins(tmp_path):
    for label in (0, 1):
        (folder := tmp_path / f"y={label}" / "x=9").mkdir(parents=True)
        write(folder / "part.csv", "x\na\nb\n")
    schema, batch = read(tmp_path, label="y")
    assert (schema.names, batch.labels.tolist(), len({*batch.ids})) == (["x"], [0, 0, 1, 1], 2)


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_spark_metadata/0", "Spark stream"),
        ("delete_delta_0000002_0000002_0000/bucket_0", "Hive"),
    ],
)
def test_a_table_with_a_log_of_its_own_is_refused_from_above_and_within(tmp_path, marker, name):
    table = partitioned(tmp_path / "table")
    (table / marker).parent.mkdir()
    write(table / marker, "{}")
    for paths in ([tmp_path], [table], [table / "site=news"], [*table.glob("*/part-0.csv")]):
        with pytest.raises(InputError, match=name):
            Log(paths)
    assert Log([table / "site=news" / "part-0.csv"]).sources


def laid_out(folder, *names):
    """Each file has one row, whose label tells it from the others."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder / name, f"y,x\n{number},a\n")
    return folder


def labels(*paths):
    return read(*paths, label="y", loss="squared")[1].labels.tolist()


def ways_to_name(folder):
    """As a folder and as a URL, and as a shell expands `folder/*` and `folder/**`."""
    visible = sorted(x for x in folder.rglob("*") if "/_" not in str(x.relative_to(folder.parent)))
    entries = [path for path in visible if path.parent == folder]
    return [folder], [f"file://{folder}"], entries, [path for path in visible if path.is_file()]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a", "b", "_temporary/0/c"], "_temporary"),
        (["day=1/a", "day=1/_SUCCESS", "day=2/b", "day=2/_temporary/0/c"], "day=2 holds _temp"),
        (["_started_1", "tid-1-a", "_started_2", "_committed_2", "tid-2-b"], "_started_1"),
        (["base_0000001/a", "base_0000002/a"], "Hive"),
        (["a.csv", "b.csv._COPYING_"], "_COPYING_ is named as"),
        (["FlumeData.16", "FlumeData.17.tmp"], "tmp is named as"),
    ],
)
def test_unfinished_rows_are_refused_however_the_files_are_named(tmp_path, names, cause):
    for paths in ways_to_name(laid_out(tmp_path, *names)):
        with pytest.raises(InputError, match=cause):
            Log(paths)


@pytest.mark.parametrize(
    "names",
    [["a", "b", "_started_1", "_committed_1"], ["base_0000001/a", "base_0000001/b"]],
)
def test_finished_jobs_are_read(tmp_path, names):
    for paths in ways_to_name(laid_out(tmp_path, *names)):
        assert labels(*paths) == [0, 1]


def test_a_finished_partition_is_read_while_the_next_is_written(tmp_path):
    assert labels(laid_out(tmp_path, "day=1/a", "_temporary/0/day=2/a") / "day=1") == [0]


def test_a_url_of_another_kind_is_refused_without_its_password():
    with pytest.raises(InputError, match=r"cannot read ftp://127\.0\.0\.1/log: .*s3://"):
        Log(["ftp://me:se/cret@127.0.0.1/log?token=1"])


@pytest.mark.parametrize("link", ["current", "latest", "day=1/again"])
@pytest.mark.parametrize("target", ["day=2", "day=2/a", "."])
def test_a_link_adds_no_rows_and_takes_no_column_away(tmp_path, link, target):
    logs = laid_out(tmp_path / "logs", "day=1/a", "day=2/a")
    wanted = read(logs, label="y")[1]
    (logs / link).symlink_to(logs / target)
    (tmp_path / "mounted").symlink_to(logs)
    for paths in ([logs], [tmp_path / "mounted"], sorted(logs.iterdir())):
        assert_same_examples(wanted, read(*paths, label="y")[1])


def test_a_link_to_rows_outside_is_followed(tmp_path):
    laid_out(tmp_path, "logs/1", "outside")
    (tmp_path / "logs" / "2").symlink_to(tmp_path / "outside")
    assert labels(tmp_path / "logs") == [0, 1]


def test_only_a_path_that_is_named_twice_is_read_twice(tmp_path):
    laid_out(tmp_path, "a", "b")
    assert labels(tmp_path, tmp_path / "a") == [0, 1]
    assert labels(tmp_path / "b", tmp_path / "b") == [1, 1]


PACKINGS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKINGS)
@pytest.mark.parametrize(
    ("packed", "wanted"), [("1 2", [1, 2]), ("1", [1, 2]), ("1 2 3", [1, 2, 3]), ("3", [1, 2, 3])]
)
def test_a_packed_copy_adds_no_rows(tmp_path, suffix, packed, wanted):
    write(tmp_path / "a.csv", "y,x\n1,a\n2,a\n")
    text = "y,x\n" + "".join(f"{label},a\n" for label in packed.split())
    write(tmp_path / f"a.csv.{suffix}", PACKINGS[suffix](text.encode()))
    for paths in ways_to_name(tmp_path):
        assert labels(*paths) == wanted


@pytest.mark.parametrize("suffix", PACKINGS)
def test_an_empty_part_has_no_rows_however_it_is_packed(tmp_path, suffix):
    for name in ("part-0", "part-2"):
        write(tmp_path / name, PACKINGS[suffix](b""))
    for paths in ways_to_name(laid_out(tmp_path, "part-1")):
        assert labels(*paths) == [0]
    with pytest.raises(InputError, match="part-0 is empty"):
        labels(tmp_path / "part-0")


def test_zstd_may_start_with_a_frame_to_skip(tmp_path):
    frame = PACKINGS["zst"](b"y,x\n7,a\n")
    skipped = b"\x50\x2a\x4d\x18\4\0\0\0" + len(frame).to_bytes(4, "little")
    assert labels(write(tmp_path / "log", skipped + frame)) == [7]


@pytest.mark.parametrize("place", [".", "site=news", "model"])
def test_saved_weights_among_logs_hide_no_rows(tmp_path, place):
    folder = partitioned(tmp_path / "log")
    before = read(folder, label="click")[1]
    printed("train", folder, "--label", "click", "--out", folder / place)
    assert_same_examples(before, read(folder, label="click")[1])
    write(folder / "site=news" / "vectors.safetensors", b"\x08\0\0\0\0\0\0\0{}      ")
    with pytest.raises(InputError, match=r"vectors\.safetensors"):
        read(folder, label="click")
