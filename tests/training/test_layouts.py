"""The layout of a log is not information: any order, and any split into files, gives one model."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from logs import as_json, command, predictions

from manyhot.data.batch import Batch
from manyhot.data.features.schema import Column, Schema
from manyhot.data.selection import Layout
from manyhot.models.losses import loss_of
from manyhot.ranks import SINGLE_PROCESS
from manyhot.training import fit
from manyhot.training.rows import cache, sample
from manyhot.training.rows.order import is_sorted_by_label, misleads

DAYS, LATER_DAYS = 42, 5


def world(seed, rows=16_000):
    """A log with a step in the rate, bursts and columns in runs, and the days that follow it."""
    random = np.random.default_rng(seed)
    count = rows * (DAYS + LATER_DAYS) // DAYS
    day = np.sort(random.uniform(0, DAYS + LATER_DAYS, count))
    user, ad, region = (random.integers(size, size=count) for size in (150, 20, 3))
    logits = random.normal(0, 0.6, 150)[user] + random.normal(0, 0.6, 20)[ad] + 0.3 * region
    logits += np.where(day < random.uniform(15, 32), -1.5, random.choice([-2.6, -0.4]))
    for start in random.uniform(0, DAYS - 8, 3):
        logits += 1.5 * ((day > start) & (day < start + 0.5))
    frame = pd.DataFrame(
        {
            "click": (random.logistic(size=count) < logits).astype(int),
            "time": np.datetime64("2024-03-04") + (day * 86_400).astype("m8[s]"),
            "user": [f"u{x:03}" for x in user],
            "ad": [f"a{x}" for x in ad],
            "region": [f"r{x}" for x in region],
            "version": [f"v{x}" for x in (day // 7).astype(int)],
        }
    )
    return frame[day < DAYS], frame[day >= DAYS]


def parts(frame, count):
    return [frame.iloc[rows] for rows in np.array_split(np.arange(len(frame)), count)]


LAYOUTS = {
    "newest first": lambda x: [x[::-1]],
    "shuffled": lambda x: [x.sample(frac=1, random_state=0)],
    "by region": lambda x: [x.sort_values("region", kind="stable")],
    "by user": lambda x: [x.sort_values("user", kind="stable")],
    "by label": lambda x: [x.sort_values("click", kind="stable")],
    "a file for each region": lambda x: [own for _, own in x.groupby("region")],
    "files in reverse": lambda x: parts(x, 5)[::-1],
    "rising parts, newest first": lambda x: [pd.concat(parts(x, 6)[::-1])],
}


def trained(folder, files, later, *options):
    """The summary, and the loss on the later rows."""
    folder.mkdir()
    paths = [folder / f"{number}.csv" for number in range(len(files))]
    for path, frame in zip([*paths, folder / "later.csv"], [*files, later], strict=True):
        frame.to_csv(path, index=False)
    summary = as_json("train", *paths, "--label", "click", "--out", folder / "m", *options)
    return summary, as_json("eval", folder / "m", folder / "later.csv")["log_loss"]


def order_of(summary):
    return next(x["chosen"] for x in summary["decisions"] if x["what"] == "order")


@pytest.mark.parametrize(
    ("model", "seed"),
    [
        *(("linear", seed) for seed in range(4)),
        ("stack --epochs 2", 4),
        ("deepfm --epochs 2 --cross none", 6),
    ],
)
def test_any_layout_gives_the_loss_of_the_order_in_time(tmp_path, model, seed):
    rows, later = world(seed)
    options = "--model", *model.split()
    _, in_order = trained(tmp_path / "in order", [rows], later, *options)
    losses = {
        name: trained(tmp_path / name, layout(rows), later, *options)[1]
        for name, layout in LAYOUTS.items()
    }
    assert losses == pytest.approx(dict.fromkeys(LAYOUTS, in_order), abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_any_layout_gives_the_same_loss_without_a_clock(tmp_path, seed):
    rows, later = (x.drop(columns="time") for x in world(seed))
    losses = [trained(tmp_path / name, layout(rows), later)[1] for name, layout in LAYOUTS.items()]
    assert np.ptp(losses) < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_a_log_in_order_of_time_or_in_none_streams(tmp_path, seed):
    rows, later = world(seed)
    layouts = {
        "in order": [rows],
        **{x: LAYOUTS[x](rows) for x in ("shuffled", "files in reverse")},
    }
    for name, files in layouts.items():
        assert order_of(trained(tmp_path / name, files, later)[0]) == "as given"


def test_rows_that_outgrow_the_memory_are_sorted_too(tmp_path, monkeypatch):
    rows, later = world(0)
    in_order = trained(tmp_path / "a", [rows], later)[1]
    monkeypatch.setattr(cache, "MEMORY_BYTES", 200_000)
    monkeypatch.setattr(sample, "_MAX_NUMBERS", 100_000)
    summary, loss = trained(tmp_path / "b", [rows[::-1]], later)
    assert order_of(summary) == "by time"
    assert loss == pytest.approx(in_order, abs=0.002)


@pytest.mark.parametrize("layout", ["shuffled", "by region", "by label"])
def test_a_pipe_gives_the_model_of_its_file(tmp_path, layout):
    rows, later = world(1)
    trained(folder := tmp_path / "file", LAYOUTS[layout](rows), later)
    train = sys.executable, "-m", "manyhot", "train", "-", "--label", "click", "--out", "pipe"
    subprocess.run(train, input=(folder / "0.csv").read_bytes(), cwd=tmp_path, check=True)
    test = folder / "later.csv"
    assert (predictions(tmp_path / "pipe", test) == predictions(folder / "m", test)).all()


def test_a_pipe_too_long_to_keep_is_refused_if_its_order_misleads(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "_MAX_KEPT_OF_STREAM", 1000)
    random = np.random.default_rng(0)
    clicks = random.random(900_000) < np.repeat([0.1, 0.5], 450_000)
    rows = {"click": clicks.astype(int), "ad": random.integers(99, size=len(clicks))}
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False)
    with subprocess.Popen(["cat", tmp_path / "log.csv"], stdout=subprocess.PIPE) as cat:
        pipe = f"/dev/fd/{cat.stdout.fileno()}"
        status, _, error = command("train", pipe, "--label", "click", "--out", tmp_path / "m")
    assert status and "pass --shuffle" in error


def sampled(labels, loss, batch_rows=1000):
    classes = {"logistic": (0, 1), "softmax": (0, 1, 2, 3)}.get(loss)
    schema = Schema(("y",), None, (Column("x", "id"),), (), Layout("table", ()), loss, classes)
    count = len(labels)
    features = np.zeros(count, np.int32), np.arange(count), np.ones(count, np.float32)
    rows = Batch(np.arange(count + 1), *features, labels.astype(float), np.ones(count))
    sampling = sample.Sampling(schema, SINGLE_PROCESS)
    for start in range(0, count, batch_rows):
        sampling.add(rows.slice(start, start + batch_rows))
    return sampling.finish(), loss_of(schema)


LABELS = {
    "even": ("logistic", lambda random, n: random.random(n) < 0.5),
    "rare": ("logistic", lambda random, n: random.random(n) < max(0.002, 60 / n)),
    "classes": ("softmax", lambda random, n: random.choice(4, n, p=[0.6, 0.2, 0.15, 0.05])),
    "counts": ("poisson", lambda random, n: random.poisson(2, n)),
    "heavy tails": ("squared", lambda random, n: random.standard_cauchy(n)),
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("rows", [200, 5000, 100_000])
def test_sorted_labels_are_told_from_chance(monkeypatch, kind, rows):
    monkeypatch.setattr(sample, "_MAX_NUMBERS", 400_000)
    loss, draw = LABELS[kind]
    for seed in range(10):
        labels = draw(np.random.default_rng(seed), rows)
        assert not misleads(*sampled(labels, loss))
    assert misleads(*sampled(np.sort(labels), loss))
    assert is_sorted_by_label(*sampled(np.sort(labels)[::-1], loss))


def test_the_sample_is_even_and_does_not_depend_on_the_batches(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_NUMBERS", 40_000)
    labels = np.arange(50_000) % 10 == 0
    first, second = (sampled(labels, "logistic", rows)[0] for rows in (77, 9000))
    assert first.rows.ids.tolist() == second.rows.ids.tolist()
    assert len(first.rows) < 3000
    tenths = np.bincount((first.places * 10).astype(int), first.counts * first.rows.labels)
    assert tenths == pytest.approx([500] * 10, rel=0.03)
