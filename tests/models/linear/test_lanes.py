"""Several pieces at once: one result on any threads, and nearly that of learning in turn."""

import threading

import numpy as np
import pandas as pd
import pytest
from logs import as_json, command, predictions

import manyhot as mh
from manyhot.checkpoint.store import read_checkpoint
from manyhot.data.formats import text
from manyhot.models.linear import pieces, schedule
from manyhot.models.linear.common import Common
from manyhot.models.linear.lanes import Lanes
from manyhot.models.stack import rounds
from manyhot.training.resume import Checkpoints


@pytest.fixture
def short_pieces(monkeypatch):
    """So that a log of some thousand rows is learned as one of millions is."""
    monkeypatch.setattr(schedule, "_LEAST_FEATURES", 128)
    monkeypatch.setattr(schedule, "_MOST_FEATURES", 512)
    monkeypatch.setattr(rounds, "_ROWS_LEARNED_IN_FULL", 4096)
    monkeypatch.setattr(rounds, "_LEAST_STEP_ROWS", 64)


def table(rows, seed, columns=3, noise=1.0):
    """With little `noise`, the columns all tell the same."""
    random = np.random.default_rng(seed)
    cause = random.normal(size=(rows, 1))
    values = (3 * (cause + noise * random.normal(size=(rows, columns)))).round().astype(int)
    frame = pd.DataFrame(np.char.add("v", values.astype(str))).add_prefix("c")
    frame["user"] = np.char.add("u", random.zipf(1.2, rows).astype(str))
    frame["click"] = (random.logistic(size=rows) < cause[:, 0] - 1).astype(int)
    frame["kind"] = frame["click"] + (random.random(rows) < 0.3)
    return frame


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    table(14_000, 0).to_csv(path := tmp_path_factory.mktemp("lanes") / "log.csv", index=False)
    return path


def checksums(model):
    with read_checkpoint(model) as checkpoint:
        return {
            name: [{key: x.tobytes() for key, x in part.items()} for part in checkpoint.parts(name)]
            for name in ("table", "dense")
        }


CLICK = "--label click --ignore kind"
OPTIONS = [
    CLICK,
    f"{CLICK} --epochs 2 --hold-out none",
    f"{CLICK} --min-count 2",
    f"{CLICK} --entry probability_entry:0.5 --max-rows 300 --forget-after 4000",
    f"{CLICK} --model stack --epochs 2 --cross none",
    "--label kind --ignore click --loss softmax",
]


@pytest.mark.parametrize("options", OPTIONS)
def test_threads_and_batches_change_no_bit(log, tmp_path, monkeypatch, short_pieces, options):
    count_due, most_outstanding = Lanes._count_due, [0]

    def watching(self, piece):
        most_outstanding[0] = max(most_outstanding[0], len(self._outstanding))
        return count_due(self, piece)

    monkeypatch.setattr(Lanes, "_count_due", watching)
    found = []
    for threads, block in ((1, 1 << 20), (2, 3000), (9, 20_000)):
        monkeypatch.setattr(text, "BLOCK_BYTES", block)
        out = tmp_path / str(threads)
        as_json("train", log, *options.split(), "--threads", threads, "--out", out)
        found.append(checksums(out))
    assert found[0] == found[1] == found[2]
    assert most_outstanding[0] > 2


@pytest.mark.parametrize("options", OPTIONS)
def test_a_run_that_is_stopped_at_each_checkpoint_ends_the_same(
    log, tmp_path, monkeypatch, short_pieces, options
):
    train = "train", log, *options.split(), "--out"
    as_json(*train, tmp_path / "unbroken")
    save = Checkpoints.save

    def save_and_stop(self, state):
        save(self, state)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    stops = 0
    while command(*train, tmp_path / "m", "--checkpoint-every", 4500, "--resume")[0] == 130:
        stops += 1
    assert stops >= 2
    assert (predictions(tmp_path / "m", log) == predictions(tmp_path / "unbroken", log)).all()


@pytest.mark.parametrize("kind", ["linear", "stack"])
@pytest.mark.parametrize(
    ("columns", "noise", "repeats"), [(3, 1.0, 1), (3, 1.0, 3), (30, 0.05, 1), (100, 0.3, 1)]
)
def test_the_loss_is_that_of_learning_in_turn(monkeypatch, kind, columns, noise, repeats):
    rows = table(42_000 // repeats, columns, columns, noise).drop(columns="kind")
    later = table(5000, 1, columns, noise)

    def loss():
        model = mh.Classifier(kind, epochs=1, shuffle=False, threads=1)
        chances = model.fit(pd.concat([rows] * repeats), "click").predict_proba(later)
        return -np.log(chances[np.arange(len(later)), later["click"]]).mean()

    monkeypatch.setattr(schedule.Schedule, "_end_of_turns", 1 << 40)
    in_turn = loss()
    monkeypatch.undo()
    monkeypatch.setattr(schedule, "_LEAST_FEATURES", 64 * columns)
    monkeypatch.setattr(schedule, "_MOST_FEATURES", 256 * columns)
    assert loss() < in_turn + 0.002


@pytest.mark.parametrize("failing", [0, 70, 71, 140])
def test_a_fault_in_one_piece_ends_all_threads(log, monkeypatch, short_pieces, failing):
    learn, calls = pieces.Piece.learn, iter(range(10**6))

    def learn_or_fail(*arguments):
        if next(calls) == failing:
            raise MemoryError
        learn(*arguments)

    monkeypatch.setattr(pieces.Piece, "learn", learn_or_fail)
    with pytest.raises(MemoryError):
        mh.Classifier(threads=6, ignore=["kind"]).fit(pd.read_csv(log), "click")
    assert not [x for x in threading.enumerate() if x.name.startswith("ThreadPoolExecutor")]


def test_a_model_that_ends_worse_than_a_constant_says_so(log, tmp_path, monkeypatch):
    weights = Common.weights
    monkeypatch.setattr(Common, "weights", lambda *arguments: -weights(*arguments))
    status, _, error = command("train", log, *CLICK.split(), "--out", tmp_path / "m")
    assert status == 0 and "worse than a constant" in error
