import contextlib
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from logs import as_json, click_rows, command, predictions, printed, refusal, write
from training.support import history_rows, state, train

from manyhot.training.resume import Checkpoints
from manyhot.training.rows import cache, hold_out

EVERY = "--checkpoint-every", 700


@contextlib.contextmanager
def interrupted_after_each_save(monkeypatch, stages):
    save = Checkpoints.save

    def save_and_stop(self, run):
        save(self, run)
        stages.append(run.position.stage)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_stop)
        yield


def interrupt(monkeypatch, *arguments):
    with interrupted_after_each_save(monkeypatch, stages := []):
        status, *_ = command(*arguments)
    assert (status, len(stages)) == (130, 1)


def lasting(summary):
    return {key: x for key, x in summary.items() if key not in ("seconds", "memory_bytes")}


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ("", {"stream"}),
        ("--entry probability_entry:0.5 --negative-rate 0.8 --l1 0.1", {"stream"}),
        ("--loss squared --forget-after 600 --max-rows 15", {"stream"}),
        ("--epochs 3 --cross auto", {"search", "refit"}),
        ("--model stack --epochs 3 --min-count 2", {"search", "refit"}),
        ("--model stack --epochs 1 --no-shuffle --max-rows 15", {"stream"}),
        ("--model fm --epochs 1 --no-shuffle", {"stream"}),
        ("--model deepfm --epochs 3 --no-refit --max-rows 15", {"search"}),
        ("--model dcn --epochs 2 --hashed-weights 200", {"search", "refit"}),
        ("--model din --epochs 2 --hold-out time", {"search", "refit"}),
    ],
)
def test_a_run_broken_at_every_checkpoint_ends_as_an_unbroken_one(
    tmp_path, monkeypatch, options, stages
):
    monkeypatch.setattr(cache, "MEMORY_BYTES", 100_000)
    options = *options.split(), "--multi", "seen:|"
    check_broken_run(tmp_path, monkeypatch, history_rows(2500), options, stages)


def test_a_log_that_turns_out_sorted_resumes_exactly(tmp_path, monkeypatch):
    rows = sorted(click_rows(), key=lambda row: row["click"])
    check_broken_run(tmp_path, monkeypatch, rows, (), {"stream", "search"})


def test_a_large_log_whose_best_model_lies_behind_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(hold_out, "MAX_ROWS", 800)
    monkeypatch.setattr("manyhot.training.stopping.LARGE_LOG", 1000)
    rows = [row | {"noise": f"n{n // 2}"} for n, row in enumerate(click_rows(9000))]
    options = "--model", "fm", "--epochs", 9, "--cross", "none"
    check_broken_run(tmp_path, monkeypatch, rows, options, {"search", "top up"})
    saved = state(tmp_path / "model")
    assert saved["finished"]["summary"]["epochs"] * 8200 < saved["curve"][-1]["rows"]


def check_broken_run(folder, monkeypatch, rows, options, expected_stages):
    unbroken = train(folder, rows, *options, name="unbroken")
    log, out = folder / "unbroken.csv", folder / "model"
    arguments = "train", log, "--label", "click", "--out", out, *options, *EVERY, "--resume"
    with interrupted_after_each_save(monkeypatch, stages := []):
        while (result := command(*arguments, "--json"))[0] == 130:
            assert len(stages) < 100
    assert result[0] == 0, result[2]
    assert {*stages} == expected_stages
    assert lasting(json.loads(result[1])).keys() == lasting(unbroken).keys()
    metric = "rmse" if "rmse" in unbroken else "log_loss"
    assert json.loads(result[1])[metric] == pytest.approx(unbroken[metric], rel=1e-9)
    np.testing.assert_array_equal(predictions(out, log), predictions(folder / "unbroken", log))
    assert not (out / "checkpoint").exists()


def test_a_killed_process_resumes(tmp_path):
    train(tmp_path, click_rows(30_000), "--epochs", 2, name="unbroken")
    log, out = tmp_path / "unbroken.csv", tmp_path / "model"
    arguments = "train", log, "--label", "click", "--epochs", 2, "--out", out, *EVERY
    with subprocess.Popen([sys.executable, "-m", "manyhot", *map(str, arguments)]) as process:
        while process.poll() is None and not (out / "checkpoint" / "manifest.json").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode < 0
    printed(*arguments, "--resume")
    np.testing.assert_array_equal(predictions(out, log), predictions(tmp_path / "unbroken", log))


@pytest.fixture
def arguments(tmp_path):
    log = write(tmp_path / "log.csv", click_rows())
    return "train", log, "--label", "click", "--out", tmp_path / "model", *EVERY


def test_a_finished_run_is_left_alone(tmp_path, arguments):
    for first in (arguments, arguments[:-2]):
        summary = as_json(*first, "--overwrite")
        files = sorted((tmp_path / "model").iterdir())
        again = as_json(*first, "--resume")
        assert (again["already_finished"], again["log_loss"]) == (True, summary["log_loss"])
        assert sorted((tmp_path / "model").iterdir()) == files
    assert "options have changed" in refusal(*arguments, "--resume", "--l1", 1)


def test_changed_input_or_options_are_refused(tmp_path, monkeypatch, arguments):
    interrupt(monkeypatch, *arguments)
    assert "pass --resume" in refusal(*arguments)
    assert "options have changed" in refusal(*arguments, "--resume", "--seed", 1)
    log = tmp_path / "log.csv"
    text, status = log.read_bytes(), log.stat()
    log.write_bytes(text.replace(b"news", b"mews", 1))
    os.utime(log, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "input has changed" in refusal(*arguments, "--resume")
    # A fresh copy of the same bytes is the same input.
    log.write_bytes(text)
    assert as_json(*arguments, "--resume")["rows"] == 2000


def test_a_stream_cannot_resume(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "stream" in refusal("train", pipe, "--out", tmp_path / "model", "--resume")


def test_a_daily_job_keeps_its_model_until_the_day_is_learned_once(tmp_path, monkeypatch):
    train(tmp_path, click_rows())
    model, day = tmp_path / "model", write(tmp_path / "day2.csv", click_rows(seed=1))
    printed("train", day, "--from", model, "--out", tmp_path / "unbroken")
    before = predictions(model, day)
    arguments = "train", day, "--from", model, "--out", model, *EVERY, "--resume"
    interrupt(monkeypatch, *arguments)
    np.testing.assert_array_equal(predictions(model, day), before)
    assert as_json("eval", model / "checkpoint", day)["log_loss"] < 0.6
    notes = write(model / "checkpoint" / "notes.txt", "mine")
    for _ in range(2):
        printed(*arguments)
        np.testing.assert_array_equal(
            *(predictions(x, day) for x in (model, tmp_path / "unbroken"))
        )
    assert [*(model / "checkpoint").iterdir()] == [notes]
    next_day = write(tmp_path / "day3.csv", click_rows(seed=2))
    assert as_json("train", next_day, *arguments[2:])["total_rows"] == 6000


@pytest.mark.parametrize("options", [(), ("--epochs", 2), ("--label-delay", 100, "--time", "n")])
def test_files_that_a_checkpoint_has_learned_in_part_are_refused(tmp_path, monkeypatch, options):
    rows = [row | {"n": n} for n, row in enumerate(click_rows(2500))]
    log, later = write(tmp_path / "log.csv", rows[:2000]), write(tmp_path / "b.csv", rows[2000:])
    first = "train", log, "--label", "click", "--out", tmp_path / "model", *EVERY, *options
    interrupt(monkeypatch, *first)
    onward = "--from", tmp_path / "model" / "checkpoint", "--out", tmp_path / "next", "--overwrite"
    copy = write(tmp_path / "copy.csv", rows[:2000])
    for files in ([log], [copy], [later, log]):
        assert "learned part of" in refusal("train", *files, *onward)
    assert as_json("train", later, *onward)["rows"] >= 400
    in_place = "--from", tmp_path / "next", "--out", tmp_path / "next"
    if "--label-delay" not in options:
        assert "learned part of" in refusal("train", log, *in_place)
    assert as_json("train", log, *onward, "--again")["rows"] >= 1900
    assert json.loads(command("train", log, *in_place, "--json")[1])["rows"] == 0
    as_json(*first, "--resume")
    assert not state(tmp_path / "model")["provenance"]["partly_learned"]
