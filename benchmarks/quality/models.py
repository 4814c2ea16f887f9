"""Test log loss and training time of each model on its defaults, beside CatBoost on its own.

Our time is that of the whole process. CatBoost's is that of `fit` alone. It is told which columns
are amounts, and gets the hour and weekday of a time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
from catboost import CatBoostClassifier
from sklearn.metrics import log_loss

from benchmarks.common.processes import train_and_test
from benchmarks.common.public_sets import AMOUNTS, LABELS, files_of, read_frame
from benchmarks.common.table import Table, time_text

MODELS = ["linear", "stack", "fm", "deepfm", "dcn", "CatBoost"]
# A tree loses nothing by splitting a small count as a number.
SMALL_AMOUNTS = {
    "census": ["employer_size", "weeks_worked"],
    "answers": ["step"],
    "flights": ["distance"],
}


def catboost(name: str) -> tuple[float, float]:
    """Its loss and seconds."""
    amounts = AMOUNTS.get(name, []) + SMALL_AMOUNTS.get(name, [])

    def read(path: Path) -> tuple[pd.DataFrame, pd.Series]:
        frame = read_frame(path, dtype=str, keep_default_na=False)
        frame = frame.drop(columns="id", errors="ignore").astype(object)
        if "time" in frame:
            times = pd.to_datetime(frame.pop("time")).dt
            frame["hour"], frame["weekday"] = times.hour, times.day_of_week
        frame[amounts] = frame[amounts].apply(pd.to_numeric, errors="coerce")
        return frame, frame.pop(LABELS[name]).astype(int)

    (rows, labels), (test_rows, test_labels) = map(read, files_of(name))
    words = [column for column in rows if column not in amounts]
    model = CatBoostClassifier(cat_features=words, verbose=False, allow_writing_files=False)
    started = time.perf_counter()
    model.fit(rows, labels)
    seconds = time.perf_counter() - started
    return log_loss(test_labels, model.predict_proba(test_rows)), seconds


def ours(name: str, model: str) -> tuple[float, float]:
    """Its loss and seconds. The stack's time is shown, so a first run compiles its kernels."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2 if model == "stack" else 1):
            options = "--label", LABELS[name], "--model", model
            summary, scores = train_and_test(*files_of(name), Path(folder), *options)
    return scores["log_loss"], summary["process_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=[*LABELS], default=[*LABELS])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    timed = [model for model in options.models if model in ("stack", "CatBoost")]
    table = Table("Set", *options.models, *(f"Time: {model}" for model in timed))
    for name in options.sets:
        losses, seconds = {}, {}
        for model in options.models:
            result = catboost(name) if model == "CatBoost" else ours(name, model)
            losses[model], seconds[model] = result
        times = [time_text(seconds[model]) for model in timed]
        table.row(name, *(f"{loss:.4f}" for loss in losses.values()), *times)


if __name__ == "__main__":
    main()
