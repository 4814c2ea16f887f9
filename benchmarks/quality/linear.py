"""Test log loss of `manyhot train` on its defaults, beside Vowpal Wabbit at its best.

The peer is told which columns are amounts, gets them as log buckets, and takes the setting that
does best on the test file.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from vowpalwabbit import Workspace

from benchmarks.common.processes import MANYHOT, manyhot
from benchmarks.common.public_sets import AMOUNTS, LABELS, files_of, read_frame
from benchmarks.common.table import Table

# The log in time order is learned up to these shares, and tested on the next tenth of the log.
CUTS = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
PEER_SETTINGS = ["", *(f"--ftrl --ftrl_alpha {rate}" for rate in (0.02, 0.05, 0.1, 0.2, 0.5, 1))]


def ours(train: Path, test: Path, label: str) -> float:
    """The log comes through a pipe."""
    with tempfile.TemporaryDirectory() as model, train.open("rb") as log:
        command = [*MANYHOT, "train", "-", "--label", label, "--out", model]
        subprocess.run(command, input=log.read(), stdout=subprocess.DEVNULL, check=True)
        return manyhot("eval", model, test)["log_loss"]


def in_time_order(logs: tuple[Path, Path]) -> None:
    frame, losses = pd.concat(pd.read_csv(log, dtype=str) for log in logs), []
    with tempfile.TemporaryDirectory() as scratch:
        train, test = Path(scratch, "train.csv"), Path(scratch, "test.csv")
        for cut in CUTS:
            end = int(len(frame) * cut)
            earlier, later = frame[:end], frame[end : end + len(frame) // 10]
            earlier.to_csv(train, index=False)
            later.to_csv(test, index=False)
            rate = np.full(len(later), earlier.label.astype(int).mean())
            losses.append((ours(train, test, "label"), log_loss(later.label.astype(int), rate)))
    table = Table("Flights, cut at", *(f"{cut:.0%}" for cut in CUTS), "Mean")
    for name, found in zip(("manyhot", "The rate so far"), np.transpose(losses), strict=True):
        table.row(name, *(f"{loss:.4f}" for loss in (*found, found.mean())))


def peer_rows(path: Path, name: str) -> tuple[list[str], list[int]]:
    frame = read_frame(path, dtype=str)
    labels = frame.pop(LABELS[name]).astype(int).tolist()
    frame = frame.drop(columns="id", errors="ignore")
    for column in AMOUNTS.get(name, ()):
        amounts = frame[column].astype(float)
        frame[column] = np.sign(amounts) * np.floor(2 * np.log2(1 + amounts.abs()))
    rows = frame.itertuples(index=False)
    return ["| " + " ".join(f"{i}={cell}" for i, cell in enumerate(row)) for row in rows], labels


def peer(train: Path, test: Path, name: str) -> float:
    (train_rows, train_labels), (test_rows, test_labels) = (
        peer_rows(train, name),
        peer_rows(test, name),
    )
    losses = []
    for settings in PEER_SETTINGS:
        model = Workspace(f"--quiet -b 24 --loss_function logistic --link logistic {settings}")
        for row, label in zip(train_rows, train_labels, strict=True):
            model.learn(f"{2 * label - 1} {row}")
        losses.append(log_loss(test_labels, [model.predict(row) for row in test_rows]))
        model.finish()
    return min(losses)


def main() -> None:
    table = Table("Set", "manyhot", "VW")
    for name, label in LABELS.items():
        if name != "flights":
            files = files_of(name)
            table.row(name, f"{ours(*files, label):.4f}", f"{peer(*files, name):.4f}")
    in_time_order(files_of("flights"))


if __name__ == "__main__":
    main()
