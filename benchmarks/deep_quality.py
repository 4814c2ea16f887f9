"""Test log loss and training time of every model on its defaults, beside CatBoost on its own.

    python benchmarks/deep_quality.py FOLDER

FOLDER holds NAME.train.* and NAME.test.* for each set. Our time is that of the whole process.
CatBoost's is that of `fit` alone, and it is told which columns are amounts.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
from command import train_and_test
from sklearn.metrics import log_loss
from timing import describe_machine
from train_quality import AMOUNTS, LABELS

OPTIONS = {
    "linear": [],
    "crossed": ["--cross", "auto"],
    **{name: ["--model", name] for name in ("fm", "deepfm", "dcn")},
}


def catboost(train: Path, test: Path, name: str) -> tuple[float, float]:
    from catboost import CatBoostClassifier

    def read(path: Path) -> tuple[pd.DataFrame, pd.Series]:
        frame = pd.read_csv(path, sep="\t" if ".tsv" in path.suffixes else ",", dtype=str)
        frame = frame.drop(columns="id", errors="ignore")
        labels, amounts = frame.pop(LABELS[name]).astype(int), AMOUNTS.get(name, [])
        words = frame.drop(columns=amounts).fillna("").astype(object)
        return words.join(frame[amounts].astype(float)), labels

    (rows, labels), (test_rows, test_labels) = read(train), read(test)
    words = [column for column in rows if column not in AMOUNTS.get(name, [])]
    model = CatBoostClassifier(cat_features=words, verbose=False, allow_writing_files=False)
    started = time.perf_counter()
    model.fit(rows, labels)
    seconds = time.perf_counter() - started
    return log_loss(test_labels, model.predict_proba(test_rows)), seconds


def ours(train: Path, test: Path, name: str, model: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        options = "--label", LABELS[name], *OPTIONS[model]
        summary, scores = train_and_test(train, test, Path(folder), *options)
    return scores["log_loss"], summary["process_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=[*LABELS], default=[*LABELS])
    models = [*OPTIONS, "catboost"]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    options = parser.parse_args()
    print(describe_machine())
    print(" " * 10 + "".join(f"{model:>18}" for model in options.models))
    for name in options.sets:
        paths = [next(options.folder.glob(f"{name}.{part}.*")) for part in ("train", "test")]
        print(f"{name:<10}", end="")
        for model in options.models:
            loss, taken = (
                catboost(*paths, name) if model == "catboost" else ours(*paths, name, model)
            )
            print(f"{loss:9.4f} {taken:6.1f} s", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
