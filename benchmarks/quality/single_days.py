"""Learn one day of flights and predict the next, beside the constant of the first day's rate.

Each line has the means over the pairs of days. Calibration is the predicted rate over the true one.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

import manyhot as mh
from benchmarks.common.public_sets import files_of
from benchmarks.common.table import Table

MODELS = ["linear", "stack", "deepfm"]


def pairs_of_days(count: int) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
    """They are spread evenly over the log."""
    rows = pd.read_csv(files_of("flights")[0], parse_dates=["time"])
    days = [day for _, day in rows.groupby(rows.time.dt.date)]
    # The log ends within its last day.
    firsts = np.linspace(0, len(days) - 3, count).astype(int)
    return [(days[first], days[first + 1]) for first in firsts]


def judged(labels: pd.Series, chances: np.ndarray) -> tuple[float, float]:
    return log_loss(labels, chances), chances.mean() / labels.mean()


def show(table: Table, title: str, results: list[tuple[float, float]]) -> None:
    loss, calibration = np.mean(results, 0)
    table.row(title, f"{loss:.4f}", f"{calibration:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--pairs", type=int, default=20)
    options = parser.parse_args()
    pairs = pairs_of_days(options.pairs)

    table = Table("Model", "Log loss", "Calibration")
    constants = [judged(new.label, np.full(len(new), old.label.mean())) for old, new in pairs]
    show(table, "yesterday's rate", constants)
    for name in options.models:
        for title, dropped in {"with times": [], "without": ["time"]}.items():
            results = []
            for old, new in pairs:
                model = mh.Classifier(name).fit(old.drop(columns=dropped), "label")
                chances = model.predict_proba(new.drop(columns=dropped))[:, 1]
                results.append(judged(new.label, chances))
            show(table, f"{name}, {title}", results)


if __name__ == "__main__":
    main()
