"""What holds for a log of any format, whatever the threads and wherever its blocks are cut."""

import json

import numpy as np
import pytest
from logs import assert_same_examples, click_rows, command, csv_text, printed, read, refusal, write

from manyhot.data.batch import Batch
from manyhot.data.buffers import recycled
from manyhot.data.formats import text
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.losses import loss_of

ROWS = click_rows(1500)
LINES = csv_text(ROWS).splitlines(keepends=True)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 2048)


def pairs(path, schema, threads):
    return list(Log([path], threads=threads).read(schema, loss_of(schema).label_reader(schema)))


def test_threads_change_neither_the_rows_nor_their_records(tmp_path):
    path = write(tmp_path / "log", "".join(LINES).replace("a b", '"a\nb"').replace("9\n", "9\n\n"))
    schema, whole = read(path, label="click")
    one, four = (pairs(path, schema, threads) for threads in (1, 4))
    assert len(one) > 10
    records = (np.concatenate([cells.records for cells, _ in own]) for own in (one, four))
    np.testing.assert_array_equal(*records)
    assert_same_examples(whole, Batch.join([batch for _, batch in four]))


@pytest.mark.parametrize("options", [[], ["--negative-rate", 0.5], ["--model", "stack"]])
def test_the_larger_blocks_of_many_threads_give_the_same_model(tmp_path, options):
    path = write(tmp_path / "log", ROWS)
    found = []
    for threads in (1, 8):
        model = tmp_path / f"model-{threads}"
        printed("train", path, "--label", "click", *options, "--threads", threads, "--out", model)
        found.append(printed("predict", model, path))
    assert found[0] == found[1]


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    ("late", "words"),
    [("1,2\n", "2 cells"), ("-1,5,a,1,1\n", "'-1'"), ("7,5,a,1,1\n", "not a label")],
)
def test_the_first_fault_is_the_one_reported(tmp_path, threads, late, words):
    schema, _ = read(write(tmp_path / "clean", ROWS), label="click")
    path = write(tmp_path / "log", "".join([*LINES[:1200], late * 400, "1\n", *LINES[1200:]]))
    with pytest.raises(InputError, match=f"record 1201: .*{words}"):
        pairs(path, schema, threads)


def test_memory_is_used_again_only_once_no_view_is_left():
    first = recycled((1 << 17,), np.uint8)
    address, view = first.ctypes.data, first[5:].view(np.int8)[::2]
    del first
    other = recycled((1 << 17,), np.uint8)
    assert other.ctypes.data != address
    del view
    assert recycled((1 << 14,), np.int64).ctypes.data == address


BAD = {3: "1,2\n", 700: "x,5,a,1,1\n", 701: '1,"5"5,a,1,1\n', 1400: "1,2,3,4,5,6\n"}


@pytest.fixture
def damaged(tmp_path):
    return write(tmp_path / "log", "".join(BAD.get(n, "") + line for n, line in enumerate(LINES)))


def test_bad_rows_are_skipped_and_the_rest_is_as_in_a_clean_file(tmp_path, damaged):
    clean = read(write(tmp_path / "clean", ROWS), label="click")[1]
    assert_same_examples(clean, read(damaged, text={"max_bad_rows": 4}, label="click")[1])


def test_bad_rows_are_counted_and_shown_up_to_the_limit(tmp_path, damaged):
    model = tmp_path / "model"
    training = "train", damaged, "--label", "click", "--out", model, "--json", "--max-bad-rows"
    assert "than --max-bad-rows 3; " in refusal(*training, 3)
    for arguments in (training, ("eval", model, damaged, "--json", "--max-bad-rows")):
        status, out, error = command(*arguments, 4)
        assert (status, json.loads(out)["rows"], json.loads(out)["bad_rows"]) == (0, 1500, 4)
        assert "Skipped 4 bad rows" in error
        assert all(f"record {record}:" in error for record in (4, 702, 704, 1404))
    _, out, error = command("predict", model, damaged, "--max-bad-rows", 4)
    assert len(out.split()) == 1502 and "Skipped 3 bad rows" in error


def test_bad_lines_of_sparse_text_are_skipped(tmp_path):
    path = write(tmp_path / "log", "1 3:1\n0 x\n0 4:1\n5 3:1\n" * 100)
    assert read(path, text={"max_bad_rows": 200})[1].labels.tolist() == [1, 0] * 100
