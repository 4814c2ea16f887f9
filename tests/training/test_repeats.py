"""A daily job that is run twice, or twice at once."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from logs import as_json, click_rows, command, csv_text, predictions, printed, refusal, write
from servers import eventually

import manyhot as mh
from manyhot.checkpoint.locks import claimed
from manyhot.data import fingerprints

MANYHOT = [sys.executable, "-m", "manyhot"]


@pytest.fixture
def daily(tmp_path, model):
    return shutil.copytree(model, tmp_path / "daily")


@pytest.fixture(params=["short", "long"])
def any_length(request, monkeypatch):
    if request.param == "long":
        monkeypatch.setattr(fingerprints, "_HEAD_BYTES", 1000)
        monkeypatch.setattr(fingerprints, "_SAMPLE_BYTES", 100)


def go_on(model, *arguments):
    """The summary, and what standard error says."""
    status, out, error = command("train", *arguments, "--from", model, "--out", model, "--json")
    assert status == 0, error
    return json.loads(out), error


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_learned_once_under_any_name(tmp_path, daily, next_log, any_length, pack):
    assert go_on(daily, next_log)[0]["total_rows"] == 4500
    version = as_json("inspect", daily)["version"]
    copy = write(tmp_path / "copy", pack(next_log.read_bytes()))
    summary, error = go_on(daily, copy)
    assert (summary["rows"], summary["skipped_files"]) == (0, [str(copy)])
    assert "already learned" in error
    assert as_json("inspect", daily)["version"] == version
    assert go_on(daily, copy, "--again")[0]["total_rows"] == 6000


def test_a_file_that_has_grown_is_refused(tmp_path, daily, any_length):
    rows = click_rows(200, seed=5)
    go_on(daily, write(tmp_path / "today.csv", rows[:100]))
    grown = write(tmp_path / "today.csv", rows)
    assert "only the new rows" in refusal("train", grown, "--from", daily, "--out", daily)
    assert go_on(daily, write(tmp_path / "rest.csv", rows[100:]))[0]["total_rows"] == 3200


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_is_rewritten_is_refused(tmp_path, daily, any_length, pack):
    rows = click_rows(200, seed=5)
    (logs := tmp_path / "logs").mkdir()
    go_on(daily, write(logs / "day.csv", pack(csv_text(rows).encode())))
    rows[0]["click"] ^= 1
    write(logs / "day.csv", pack(csv_text(rows).encode()))
    assert "day.csv has changed" in refusal("train", logs, "--from", daily, "--out", daily)
    assert go_on(daily, logs, "--again")[0]["rows"] == 200
    assert go_on(daily, logs)[0]["rows"] == 0


def test_a_link_may_move_on_to_each_new_day(tmp_path, daily):
    for day in (5, 6):
        (link := tmp_path / "latest.csv").unlink(missing_ok=True)
        link.symlink_to(write(tmp_path / f"{day}.csv", click_rows(50, seed=day)))
        assert go_on(daily, link)[0]["rows"] == 50


def test_only_the_new_files_of_a_folder_are_learned(tmp_path, daily, log, next_log):
    (logs := tmp_path / "logs").mkdir()
    shutil.copy(log, logs)
    shutil.copy(next_log, logs)
    as_json("train", next_log, "--from", daily, "--out", tmp_path / "alone")
    assert go_on(daily, logs, next_log)[0]["rows"] == 1500
    assert (predictions(daily, log) == predictions(tmp_path / "alone", log)).all()
    assert go_on(daily, logs)[0]["rows"] == 0


def test_the_same_bytes_in_another_partition_are_other_rows(tmp_path, daily, next_log):
    for country in ("US", "DE"):
        (folder := tmp_path / f"country={country}").mkdir()
        assert go_on(daily, shutil.copy(next_log, folder))[0]["rows"] == 1500


def test_with_nothing_new_another_folder_still_gets_the_model(tmp_path, model, log):
    assert "Nothing new" in command("train", log, "--from", model, "--out", tmp_path)[1]
    assert (predictions(tmp_path, log) == predictions(model, log)).all()
    assert go_on(tmp_path, log)[0]["rows"] == 0


def test_a_later_run_waits_and_skips_what_the_earlier_one_learned(tmp_path, daily, next_log):
    later_log = write(tmp_path / "day3.csv", click_rows(500, seed=2))
    arguments = [*MANYHOT, "train", "-", later_log, "--from", daily, "--out", daily]
    said = tmp_path / "said"
    with claimed(daily), next_log.open() as stream, said.open("w") as error:
        later = subprocess.Popen(arguments, stdin=stream, stdout=subprocess.DEVNULL, stderr=error)
        eventually(lambda: "manyhot: waiting for another run" in said.read_text())
        go_on(daily, next_log)
    assert later.wait(120) == 0
    assert "skipped standard input" in said.read_text()
    assert as_json("inspect", daily)["rows"] == 5000


def test_an_estimator_does_not_save_over_rows_that_it_lacks(daily, next_log):
    estimator = mh.Classifier.load(daily)
    for _ in range(2):
        estimator.partial_fit(click_rows(10), "click").save(daily, overwrite=True)
    go_on(daily, next_log)
    with pytest.raises(ValueError, match="has been replaced"):
        estimator.save(daily, overwrite=True)
    assert as_json("inspect", daily)["rows"] == 4520


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_refused_batch_teaches_nothing(daily, is_loaded):
    rows = click_rows(3000)
    estimator = mh.Classifier.load(daily) if is_loaded else mh.Classifier().fit(rows, "click")
    before = estimator.predict_proba(rows)
    with pytest.raises(ValueError, match="1,234"):
        estimator.partial_fit([*rows * 30, rows[0] | {"price": "1,234"}], "click")
    estimator.save(daily, overwrite=True)
    for kept in (estimator, mh.Classifier.load(daily), pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(kept.predict_proba(rows), before, atol=1e-6)


def test_other_threads_see_only_whole_batches():
    def learn(model):
        seen = [model.decision_function(asked)[0]]
        for batch in batches:
            seen.append(model.partial_fit(batch, "click").decision_function(asked)[0])
        return seen

    asked, batches = click_rows(1), [click_rows(3000, seed) * 10 for seed in range(2)]
    model = mh.Classifier().fit(click_rows(100), "click")
    found = set()
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(learn, model)
        while not learning.done():
            found.add(model.decision_function(asked)[0])
    assert found <= set(learning.result())


def test_a_model_records_its_date_inputs_and_parent(tmp_path, daily, next_log):
    first = as_json("inspect", daily)
    go_on(daily, next_log)
    printed("export", daily, "--out", tmp_path / "export")
    found, export = as_json("inspect", daily), as_json("inspect", tmp_path / "export")
    assert (first["parent"], found["parent"]) == (None, first["version"])
    assert found["inputs"] == export["inputs"] == [str(next_log)]
    assert export["exported_from"] == found["version"] != first["version"]
    assert abs(datetime.now(UTC) - datetime.fromisoformat(found["date"])) < timedelta(hours=1)
    assert all(found[key] in printed("inspect", daily) for key in ("date", "parent", "version"))


def test_what_comes_of_a_private_model_is_private(tmp_path, daily):
    for path in daily.iterdir():
        path.chmod(0o600)
    day = write(tmp_path / "day.csv", csv_text(click_rows(50, seed=3)))
    as_json("train", day, "--from", daily, "--out", tmp_path / "next")
    go_on(daily, day)
    printed("export", daily, "--out", tmp_path / "export")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*")} == {0o600}


def test_a_file_learned_before_a_label_delay_began_is_not_learned_again(tmp_path):
    rows, model = [row | {"n": n} for n, row in enumerate(click_rows(3000))], tmp_path / "model"
    days = [write(tmp_path / f"{n}.csv", rows[1000 * n :][:1000]) for n in range(3)]
    as_json("train", days[0], "--label", "click", "--time", "n", "--out", model)
    late = write(tmp_path / "late.csv", [row | {"n": 1999} for row in rows[:5]])
    early = write(tmp_path / "early.csv", [row | {"n": 500} for row in rows[5:50]])
    assert go_on(model, days[0], early, late, "--label-delay", 1200)[0]["rows"] == 45
    assert go_on(model, *days, early, late, "--label-delay", 0)[0]["total_rows"] == 3050
