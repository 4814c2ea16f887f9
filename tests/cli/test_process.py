"""What only a process of its own can show."""

import gzip
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from logs import as_json, click_rows, command, csv_text, predictions, refusal

MANYHOT = [sys.executable, "-m", "manyhot"]


def spawn(*arguments, **options):
    return subprocess.run([*MANYHOT, *map(str, arguments)], capture_output=True, **options)


def test_standard_input_gives_the_same_model_quietly_and_without_torch(tmp_path, model, log):
    result = spawn(
        *("train", "-", "--label", "click", "--out", tmp_path, "--json"),
        input=gzip.compress(log.read_bytes()),
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert json.loads(result.stdout)["rows"] == 3000
    imports = result.stderr.decode().splitlines()
    assert all(line.startswith("import time:") for line in imports)
    assert not any(line.endswith("| torch") or " torch." in line for line in imports)
    assert (predictions(tmp_path, log) == predictions(model, log)).all()


def test_a_sorted_stream_that_must_keep_its_order_is_refused(tmp_path):
    rows = csv_text(sorted(click_rows(2000), key=lambda row: row["click"])).encode()
    options = "--label", "click", "--no-shuffle", "--out", tmp_path / "model"
    result = spawn("train", "-", *options, input=rows)
    assert result.returncode == 1
    assert b"sorted" in result.stderr
    assert not (tmp_path / "model").exists()


def test_two_models_can_read_one_stream(model, log):
    result = spawn("eval", model, "-", "--against", model, "--json", input=log.read_bytes())
    assert json.loads(result.stdout)["against"]["difference"] == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_the_earlier_model(tmp_path, log, stop):
    as_json("train", log, "--label", "click", "--out", tmp_path)
    before = predictions(tmp_path, log)
    arguments = [*MANYHOT, "train", "-", "--from", tmp_path, "--out", tmp_path]
    # A shell's background job ignores SIGINT, and so would its children.
    arguments = ["env", "--default-signal=INT", *arguments]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        header, _, rows = log.read_bytes().partition(b"\n")
        process.stdin.write(header + b"\n" + rows * 50)
        process.send_signal(stop)
        assert process.wait(60) != 0
        assert process.stderr.read() == b""
    assert (predictions(tmp_path, log) == before).all()


def test_a_terminal_gets_a_progress_bar(tmp_path, log):
    ours, theirs = pty.openpty()
    arguments = [*MANYHOT, "train", *[log] * 20, "--label", "click", "--out", tmp_path, "--json"]
    environment = os.environ | {"TERM": "xterm"}
    shown = b""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=theirs, env=environment) as run:
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(ours, 4096)
        assert json.loads(run.stdout.read())["rows"] == 60_000
    os.close(ours)
    assert b"60,000 rows" in shown


def test_closed_outputs_are_quiet(model, log):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [*MANYHOT, "predict", model, log]
    result = subprocess.run(arguments, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *arguments]).returncode == 0


def test_help_loads_nothing_heavy():
    result = spawn("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert b"predict" in result.stdout
    assert not any(name in result.stderr for name in (b"numba", b"numpy", b"pyarrow", b"torch"))


def test_the_demo_comes_near_the_best_possible_loss(tmp_path):
    status, text, _ = command("demo", "--save", tmp_path)
    assert status == 0
    assert "day1.csv exists" in refusal("demo", "--save", tmp_path)
    assert "synthetic" in text
    constant, ours, best = (float(line.split()[-1]) for line in text.splitlines()[-5:-2])
    assert best < ours < best + (constant - best) / 3
