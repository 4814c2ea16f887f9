import bz2
import csv
import gzip
import io
import json
import lzma
import signal
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import click_rows, command, predictions, printed, refusal, write

NOTES = ["=1+1", "@x", "-5", 'a,"b"\nc', "-Zk3", "007", "", "back\\slash\té\u2028"]


@pytest.fixture
def notes(tmp_path):
    rows = [row | {"note": note} for row, note in zip(click_rows(len(NOTES)), NOTES, strict=True)]
    return write(tmp_path / "notes.csv", rows)


def json_lines(content):
    return [json.loads(line) for line in content.decode().splitlines()]


def unpacked(codec):
    return lambda content: pa.input_stream(pa.py_buffer(content), codec).read()


EXACT_READERS = {
    "out.parquet": lambda content: pq.read_table(io.BytesIO(content)).to_pylist(),
    "OUT.Arrow": lambda content: pa.ipc.open_file(content).read_all().to_pylist(),
    "out.jsonl": json_lines,
    "out.ndjson.gz": lambda content: json_lines(gzip.decompress(content)),
}
UNPACKERS = {
    "gz": gzip.decompress,
    "bz2": bz2.decompress,
    "xz": lzma.decompress,
    "zst": unpacked("zstd"),
    "lz4": unpacked("lz4"),
}


@pytest.mark.parametrize("name", EXACT_READERS)
def test_typed_formats_keep_text_exactly(tmp_path, model, notes, name):
    printed("predict", model, notes, "--keep", "note", "--out", tmp_path / name)
    found = EXACT_READERS[name]((tmp_path / name).read_bytes())
    assert [row["note"] for row in found] == NOTES
    assert [row["probability"] for row in found] == pytest.approx(predictions(model, notes))


@pytest.mark.parametrize("name", [*EXACT_READERS, "out.csv"])
def test_a_log_without_rows_gives_a_file_without_rows(tmp_path, model, log, name):
    empty = write(tmp_path / "empty.csv", log.read_text().splitlines(keepends=True)[0])
    printed("predict", model, empty, "--out", tmp_path / name)
    read = EXACT_READERS.get(name, lambda content: content.splitlines()[1:])
    assert read((tmp_path / name).read_bytes()) == []


@pytest.mark.parametrize("ending", UNPACKERS)
def test_compression_follows_the_name(tmp_path, model, log, ending):
    out = tmp_path / f"out.csv.{ending}"
    printed("predict", model, log, "--out", out)
    assert UNPACKERS[ending](out.read_bytes()).decode() == printed("predict", model, log)


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t"), ("out", ",")])
def test_text_cannot_run_in_a_spreadsheet_and_changes_are_counted(
    tmp_path, model, notes, name, separator
):
    status, _, error = command("predict", model, notes, "--keep", "note", "--out", tmp_path / name)
    found = csv.DictReader((tmp_path / name).open(newline=""), delimiter=separator)
    changed = {"=1+1", "@x", "-Zk3"}
    assert [row["note"] for row in found] == ["'" + x if x in changed else x for x in NOTES]
    assert status == 0
    assert error.startswith("manyhot: 3 cells")


@pytest.mark.parametrize("name", ["out.xlsx", "out.csv.zip", "out.parquet.gz"])
def test_a_format_that_is_not_written_is_refused(tmp_path, model, log, name):
    assert ".parquet" in refusal("predict", model, log, "--out", tmp_path / name)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv.zst", "out.jsonl.gz"])
def test_bad_input_leaves_the_earlier_file(tmp_path, model, log, name):
    out = write(tmp_path / name, "earlier")
    assert "nothing" in refusal("predict", model, log, "--keep", "nothing", "--out", out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_no_two_columns_share_a_name(model, log):
    assert "two columns" in refusal("predict", model, log, "--keep", "user", "--keep", "user")
    assert "two columns" in refusal("predict", model, log, "--keep", "probability")


def test_a_terminated_run_leaves_no_draft(tmp_path, model):
    arguments = [sys.executable, "-m", "manyhot", "predict", model, "-", "--out", tmp_path / "out"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not [*tmp_path.iterdir()]:
            time.sleep(0.01)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
        assert process.stderr.read() == b""
    assert not [*tmp_path.iterdir()]
