"""`manyhot train` on several ranks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch.distributed as dist
from distributed.launch import TIME_LIMIT, on_ranks
from logs import as_json, click_rows, command, csv_text, predictions, write
from training.support import history_rows, paired_rows

from manyhot.data.features.encoder import Encoder
from manyhot.distributed.ranks import all_ranks
from manyhot.training import job
from manyhot.training.resume import Checkpoints


def run_command(*arguments):
    """The status, output and errors of a rank, and how many rows it has encoded."""
    encode, encoded = Encoder.encode, []

    def counting(self, cells):
        encoded.append(len(cells))
        return encode(self, cells)

    with (
        mock.patch.object(job, "launched_ranks", lambda: contextlib.nullcontext(all_ranks())),
        mock.patch.object(Encoder, "encode", counting),
    ):
        return *command(*arguments), sum(encoded)


def training(logs, out, options):
    return "train", *logs, "--label", "click", "--out", out, "--json", *options.split()


def train(size, logs, out, options=""):
    """The summary, and the rows that each rank has encoded."""
    results = on_ranks(run_command, size, *training(logs, out, options))
    statuses, printed, errors, encoded = zip(*results, strict=True)
    assert not any((*statuses, *printed[1:], *errors)), errors
    return json.loads(printed[0]), encoded


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (click_rows, "--model deepfm --hold-out time --cross none"),
        (click_rows, "--model dcn --hold-out none --loss squared --max-rows 50"),
        (click_rows, "--model fm --hold-out none --hashed-weights 4096"),
        (history_rows, "--model din --hold-out none --multi seen:|"),
    ],
)
def test_a_deep_model_learns_what_one_process_learns(rows, options, tmp_path):
    log, options = write(tmp_path / "log.csv", rows(321)), options + " --no-shuffle --epochs 2"
    expected = as_json(*training([log], tmp_path / "one", options))
    summary, encoded = train(3, [log], tmp_path / "three", options)
    assert encoded == (expected["rows"] // 3,) * 3 and summary["ranks"] == 3
    for key in summary.keys() & {"rows", "ids", "embeddings", "log_loss", "rmse", "auc"}:
        assert summary[key] == pytest.approx(expected[key], rel=1e-3), key
    one, three = (predictions(tmp_path / name, log) for name in ("one", "three"))
    np.testing.assert_allclose(three, one, atol=1e-3)


def test_rows_of_a_thousand_columns_do_not_make_the_linear_model_diverge(tmp_path):
    random = np.random.default_rng(0)
    table = random.poisson(1.5, (3000, 1000))
    labels = random.logistic(size=3000) < table[:, :5].sum(1) - 8
    rows = [{"click": y} | dict(enumerate(x)) for y, x in zip(labels, table, strict=True)]
    train(2, [write(tmp_path / "log.csv", rows[:2000])], tmp_path / "model")
    held_out = write(tmp_path / "held-out.csv", rows[2000:])
    assert as_json("eval", tmp_path / "model", held_out)["log_loss"] < np.log(2)


def test_eight_ranks_learn_a_long_log_as_one_process_does(tmp_path):
    """Heavy rows give the intercept the precision of millions, where eight copies once diverged."""
    random = np.random.default_rng(0)
    ads, effects = random.integers(30, size=(2, 12_000)), random.normal(0, 0.5, 30)
    clicks = random.binomial(500, 1 / (1 + np.exp(1 - effects[ads].sum(0))))
    rows = {"click": clicks, "shown": 500, "ad": ads[0], "site": ads[1]}
    pd.DataFrame(rows).to_csv(log := tmp_path / "log.csv.gz", index=False)
    as_json(*training([log], tmp_path / "1", "--trials shown --epochs 1"))
    summary, _ = train(8, [log], tmp_path / "8", "--trials shown --epochs 1")
    one, eight = (as_json("eval", tmp_path / name, log)["log_loss"] for name in "18")
    assert eight == pytest.approx(one, abs=0.002) and not summary["worse_than_constant"]


@pytest.mark.parametrize("options", ["", "--l1 0.1 --entry count_filter_entry:3 --max-rows 40"])
def test_the_linear_model_is_nearly_the_same_on_two_and_three_ranks(options, tmp_path):
    log, options = write(tmp_path / "log.csv", click_rows(3001)), options + " --no-shuffle"
    alone = as_json(*training([log], tmp_path / "1", options))
    for size in (2, 3):
        summary, _ = train(size, [log], tmp_path / str(size), options)
        assert (summary["rows"], summary["ids"]) == (3001, alone["ids"])
        assert summary["log_loss"] == pytest.approx(alone["log_loss"], abs=0.01)
        assert (
            summary["nonzero_weights"]
            == as_json("inspect", tmp_path / str(size))["nonzero_weights"]
        )
    two, three = (predictions(tmp_path / name, log) for name in "23")
    assert np.abs(three - two).mean() < 0.01


def test_the_stack_learns_nearly_what_one_process_learns(tmp_path):
    log = write(tmp_path / "log.csv", click_rows(2001))
    options = "--model stack --no-shuffle --epochs 2"
    alone = as_json(*training([log], tmp_path / "1", options))
    summary, _ = train(3, [log], tmp_path / "3", options)
    assert summary["ids"] == alone["ids"]
    assert summary["valid"]["log_loss"] == pytest.approx(alone["valid"]["log_loss"], abs=0.01)
    one, three = (predictions(tmp_path / name, log) for name in "13")
    assert np.abs(one - three).mean() < 0.03


@pytest.mark.parametrize("model", ["linear", "deepfm"])
def test_uneven_files_of_one_label_each_are_read_once_and_mixed(model, tmp_path):
    rows = paired_rows(900)
    parts = [[x for x in rows if x["click"]], [x for x in rows if not x["click"]][:250]]
    logs = [write(tmp_path / f"{number}.csv", part) for number, part in enumerate(parts)]
    logs.append(write(tmp_path / "empty.csv", csv_text(rows).splitlines(True)[0]))
    options = f"--model {model} --epochs 2 --cross auto"
    summary, encoded = train(2, logs, tmp_path / "model", options)
    assert summary["rows"] == sum(encoded) == sum(map(len, parts))
    # Only a model that shuffles from the start can deal whole files.
    assert model == "linear" or encoded == tuple(map(len, parts))
    assert summary["valid"]["rows"] == sum(encoded) // 5 and summary["valid"]["auc"] > 0.85
    test = write(tmp_path / "test.csv", paired_rows(500, seed=1))
    assert as_json("eval", tmp_path / "model", test)["auc"] > 0.85


@pytest.mark.parametrize("model", ["linear", "fm"])
def test_training_goes_on_from_any_number_of_ranks_even_with_fewer_rows_than_ranks(model, tmp_path):
    first = write(tmp_path / "first.csv", click_rows(300))
    later = write(tmp_path / "later.csv", [x | {"user": 5} for x in click_rows(2, seed=1)])
    out, going_on = tmp_path / "model", f"--from {tmp_path / 'model'} --epochs 1"
    ids = train(2, [first], out, f"--model {model} --epochs 1")[0]["ids"]
    summary, encoded = train(3, [later], out, f"{going_on} --valid {first}")
    assert encoded == (101, 101, 100) and summary["total_rows"] == 302
    assert ids < summary["ids"] == as_json(*training([later], out, f"{going_on} --again"))["ids"]


def stop_after_each_save(*arguments):
    save, stages = Checkpoints.save, []

    def save_and_stop(self, run):
        save(self, run)
        stages.append(run.position.stage)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop):
        while (result := run_command(*arguments))[0] == 130:
            dist.barrier()
    return result, stages


@pytest.mark.parametrize(
    "options",
    [
        "--entry probability_entry:0.5 --negative-rate 0.8 --forget-after 600 --loss logistic",
        "--epochs 3 --no-refit",
        "--model deepfm --epochs 3 --no-refit --cross none",
    ],
)
def test_resuming_again_and_again_ends_with_the_unbroken_model(options, tmp_path):
    log = write(tmp_path / "log.csv", click_rows(1100))
    expected, _ = train(2, [log], tmp_path / "unbroken", options)
    arguments = training([log], tmp_path / "resumed", f"{options} --checkpoint-every 380 --resume")
    ((status, printed, error, _), stages), _ = on_ranks(stop_after_each_save, 2, *arguments)
    assert (status, error) == (0, "") and len(stages) >= 2
    assert json.loads(printed)["log_loss"] == pytest.approx(expected["log_loss"], rel=1e-12)
    assert not (tmp_path / "resumed" / "checkpoint").exists()
    unbroken, resumed = (predictions(tmp_path / name, log) for name in ("unbroken", "resumed"))
    np.testing.assert_array_equal(resumed, unbroken)


def refusals(*commands):
    return [run_command(*arguments)[::2] for arguments in commands]


def test_every_rank_reports_a_fault_in_one_line(tmp_path):
    rows = click_rows(200)
    good, bad = write(tmp_path / "good.csv", rows), tmp_path / "bad.csv"
    write(bad, csv_text(rows) + "1,2\n")
    done = tmp_path / "done"
    as_json(*training([good], done, "--resume"))
    write(ordered := tmp_path / "sorted.csv", sorted(rows, key=lambda row: row["click"]))
    cases = {
        "bad.csv, record 202": training([good, bad], tmp_path / "new", f"--from {done}"),
        "cannot share a stream": training(["-"], tmp_path / "new", ""),
        "sorted or grouped": training([ordered], tmp_path / "new", "--no-shuffle"),
        "already holds": training([good], done, ""),
        "number of ranks, which was 1": training([good], done, "--resume"),
    }
    for results in on_ranks(refusals, 2, *cases.values()):
        for text, (status, error) in zip(cases, results, strict=True):
            assert status == 1 and text in error and error.count("\n") == 1, error


KILLED_ONCE = """
import os, signal, sys
from manyhot.training.resume import Checkpoints
from manyhot.cli import main

def save_and_die(self, run, save=Checkpoints.save):
    save(self, run)
    print("saved at", run.position.done, file=sys.stderr)
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("0", "1"):
        os.kill(os.getpid(), signal.SIGKILL)

Checkpoints.save = save_and_die
main()
"""


def test_torchrun_restarts_a_killed_training_which_ends_as_an_unbroken_one(tmp_path):
    log = write(tmp_path / "log.csv", click_rows(1100))
    train(2, [log], tmp_path / "unbroken")
    launcher = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
    arguments = training([log], tmp_path / "resumed", "--checkpoint-every 600 --resume")
    script = write(tmp_path / "killed_once.py", KILLED_ONCE)
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *launcher.split(), script, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as torchrun:
        try:
            printed, errors = torchrun.communicate(timeout=TIME_LIMIT)
        finally:
            torchrun.send_signal(signal.SIGTERM)
    assert torchrun.returncode == 0 and json.loads(printed)["rows"] == 1100, errors
    assert 1 <= errors.count("saved at") <= 2
    unbroken, resumed = (predictions(tmp_path / name, log) for name in ("unbroken", "resumed"))
    np.testing.assert_array_equal(resumed, unbroken)


@pytest.mark.parametrize("model", ["linear", "fm"])
def test_ids_find_their_new_ranks_when_a_column_is_dropped(model, tmp_path):
    logs = [write(tmp_path / f"{day}.csv", paired_rows(400, day)) for day in range(2)]
    first, _ = train(2, logs[:1], tmp_path / "model", f"--model {model} --epochs 1 --cross a:b")
    options = f"--from {tmp_path / 'model'} --epochs 1 --drop c"
    later, _ = train(2, logs[1:], tmp_path / "next", options)
    assert later["ids"] == first["ids"] - 8
    assert later["changed_columns"] == []


def test_ranks_end_at_the_rate_of_the_newest_rows_that_came_first(tmp_path):
    random = np.random.default_rng(0)
    newest = np.datetime64("2024-09-01T00:00")
    rows = [
        {"click": int(random.random() < rate), "time": str(newest - 11 * place)}
        for place, rate in enumerate([0.4] * 3000 + [0.1] * 6000)
    ]
    log = write(tmp_path / "log.csv", rows)
    train(2, [log], tmp_path / "model")
    assert predictions(tmp_path / "model", log).mean() == pytest.approx(0.4, abs=0.04)
