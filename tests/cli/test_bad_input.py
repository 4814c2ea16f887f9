import gzip
import json
import shutil

import pytest
from logs import as_json, click_rows, csv_text, predictions, printed, refusal, write

GOOD = "y,a\n1,p\n0,q\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("\n\n", "is empty"),
        ("y,a\n", "no rows"),
        ("1,p\n0,q\n", "--no-header"),
        ("y\n1\n0\n", "no column to learn from"),
        ("y,a,a\n1,2,3\n", "2 columns named 'a'"),
        (GOOD + "1,p,extra\n", "record 4: 3 cells where the header has 2: '1,p,extra'"),
        (GOOD + "1\n", "record 4: 1 cells"),
        (GOOD + '1,"open\n0,q\n', "record 4: an unclosed quote"),
        (GOOD + '1,"open\n0,"q"\n', "record 4: an unclosed quote"),
        (GOOD + "2,p\n", "record 4: column 'y' holds '2'"),
        (GOOD + "NA,p\n", "record 4: column 'y' holds 'NA'"),
        (GOOD + "-1,p\n", "record 4: column 'y' holds '-1'"),
        ("y,a\nyes,p\nno,q\n", "--positive"),
        ("y,a\n1,p\n1,q\n", "same label"),
        (gzip.compress((GOOD * 900).encode(), mtime=0)[:-12], "truncated"),
        (b"PAR1\x15" + bytes(100), "truncated"),
    ],
)
def test_a_bad_file_gets_one_line_and_no_model(tmp_path, content, words):
    log = write(tmp_path / "log.csv", content)
    message = refusal("train", log, "--label", "y", "--out", tmp_path / "model")
    assert words in message
    assert "log.csv" in message
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "--label"),
        (("--label", "clik"), "did you mean 'click'"),
        (("--label", "click", "--ignore", "usr"), "did you mean 'user'"),
        (("--label", "click", "--cross", "user:sight"), "'sight'"),
        (("--label", "click", "--role", "user:colour"), "must be one of"),
        (("--label", "click", "--weight", "site"), "not a weight"),
        (("--label", "click", "--entry", "probability_entry:2"), "--entry"),
        (("--label", "click", "--l1", "nan"), "--l1"),
        (("--label", "click", "--threads", "0"), "--threads"),
        (("--label", "click", "--positive", "yes"), "the positive one is 'yes'"),
        (("--label", "site", "--loss", "squared"), "not a number"),
        (("--label", "click", "--colour"), "--colour"),
    ],
)
def test_a_bad_option(tmp_path, log, options, words):
    assert words in refusal("train", log, *options, "--out", tmp_path / "model")


def test_missing_things_are_named(tmp_path, model, log):
    assert "nowhere.csv" in refusal("eval", model, tmp_path / "nowhere.csv")
    assert "no saved model" in refusal("eval", tmp_path, log)
    lacking = write(tmp_path / "log", csv_text(click_rows(5)).replace("site", "place"))
    assert "no column 'site'" in refusal("predict", model, lacking)
    assert "no column 'user'" in refusal("predict", model, write(tmp_path / "vw", "1 |a x\n"))


def test_out_replaces_a_model_only_if_asked_and_spares_other_files(tmp_path, model, log, next_log):
    out = shutil.copytree(model, tmp_path / "model")
    notes = write(out / "notes.safetensors", "mine")
    arguments = "train", next_log, "--label", "click", "--out", out
    assert "--overwrite" in refusal(*arguments)
    broken = write(tmp_path / "broken", next_log.read_text() + "1,2\n")
    assert "record 1502" in refusal("train", broken, "--from", out, "--out", out)
    assert (predictions(out, log) == predictions(model, log)).all()
    printed(*arguments, "--overwrite")
    assert (as_json("inspect", out)["rows"], notes.read_text()) == (1500, "mine")


def test_a_result_never_replaces_its_input(model, log):
    before = log.read_bytes()
    assert "also an input" in refusal("predict", model, log, "--out", log)
    assert "part of the model" in refusal("inspect", model, "--html", model / "manifest.json")
    assert log.read_bytes() == before


def test_going_on_cannot_change_how_columns_are_read(tmp_path, model, log):
    assert "--role" in refusal(
        "train", log, "--from", model, "--out", tmp_path, "--role", "price:id"
    )


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_model_is_refused_by_name(tmp_path, model, log, harm, exported):
    copy = tmp_path / "model"
    printed("export", model, "--out", copy) if exported else shutil.copytree(model, copy)
    part = max(copy.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    content = part.read_bytes()
    part.write_bytes(content[:-9] if harm == "cut" else content[:-1] + bytes([content[-1] ^ 1]))
    if harm == "delete":
        part.unlink()
    assert part.name in refusal("eval", copy, log)


def test_a_newer_model_is_refused(tmp_path, model, log):
    manifest = shutil.copytree(model, tmp_path / "model") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "format version 99" in refusal("eval", manifest.parent, log)
