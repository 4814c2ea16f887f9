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
    for path in (tmp_path, table, table / "site=news"):
        with pytest.raises(InputError, match=name):
            Log([path])


def test_a_url_of_another_kind_is_refused_without_its_password():
    with pytest.raises(InputError, match=r"cannot read ftp://127\.0\.0\.1/log: .*s3://"):
        Log(["ftp://me:se/cret@127.0.0.1/log?token=1"])


def test_a_link_to_a_file_of_the_folder_adds_no_rows(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "latest.csv").symlink_to(write(logs / "1.csv", "y,x\n1,a\n"))
    (logs / "2.csv").symlink_to(write(tmp_path / "outside.csv", "y,x\n0,b\n"))
    assert read(logs, label="y")[1].labels.tolist() == [1, 0]
