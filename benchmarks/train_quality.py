"""Test log loss of `manyhot train` on its defaults, beside Vowpal Wabbit at its best.

    python benchmarks/train_quality.py FOLDER

FOLDER holds NAME.train.* and NAME.test.* for each set below. The peer is told which columns are
amounts, gets them as log buckets, and takes the setting that does best on the test file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from vowpalwabbit import Workspace

LABELS = {
    "criteo": "label",
    "avazu": "click",
    "employee": "ACTION",
    "adult": "label",
    "movielens": "label",
}
AMOUNTS = {
    "criteo": [f"I{number}" for number in range(1, 14)],
    "adult": ["age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week"],
}
PEER_SETTINGS = ["", *(f"--ftrl --ftrl_alpha {rate}" for rate in (0.02, 0.05, 0.1, 0.2, 0.5, 1))]


def ours(train: Path, test: Path, label: str) -> float:
    def manyhot(*arguments: str | Path) -> dict:
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "manyhot", *arguments, "--json"])
        )

    with tempfile.TemporaryDirectory() as model:
        manyhot("train", train, "--label", label, "--out", model)
        return manyhot("eval", model, test)["log_loss"]


def peer_rows(path: Path, name: str) -> tuple[list[str], list[int]]:
    frame = pd.read_csv(path, sep="\t" if ".tsv" in path.suffixes else ",", dtype=str)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(f"{'':<10}{'manyhot':>9}{'VW':>9}")
    for name, label in LABELS.items():
        train, test = (next(folder.glob(f"{name}.{part}.*")) for part in ("train", "test"))
        print(
            f"{name:<10}{ours(train, test, label):9.4f}{peer(train, test, name):9.4f}", flush=True
        )


if __name__ == "__main__":
    main()
