"""Learn one day of flights and predict the next, beside the constant of the first day's rate.

    python benchmarks/single_days.py FOLDER

FOLDER holds flights.train.csv.gz. Each line has the means over the pairs of days. Calibration is
the predicted rate over the true one.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

import manyhot as mh

MODELS = ["linear", "stack", "deepfm"]


def pairs_of_days(folder: Path, count: int) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
    """They are spread evenly over the log."""
    rows = pd.read_csv(folder / "flights.train.csv.gz", parse_dates=["time"])
    days = [day for _, day in rows.groupby(rows.time.dt.date)]
    # The log ends within its last day.
    firsts = np.linspace(0, len(days) - 3, count).astype(int)
    return [(days[first], days[first + 1]) for first in firsts]


def judged(labels: pd.Series, chances: np.ndarray) -> tuple[float, float]:
    return log_loss(labels, chances), chances.mean() / labels.mean()


def show(title: str, results: list[tuple[float, float]]) -> None:
    loss, calibration = np.mean(results, 0)
    print(f"{title:<24}{loss:10.4f}{calibration:14.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--pairs", type=int, default=20)
    options = parser.parse_args()
    pairs = pairs_of_days(options.folder, options.pairs)

    print(f"{'':<24}{'Log loss':>10}{'Calibration':>14}")
    constants = [judged(new.label, np.full(len(new), old.label.mean())) for old, new in pairs]
    show("yesterday's rate", constants)
    for name in options.models:
        for title, dropped in {"with times": [], "without": ["time"]}.items():
            results = []
            for old, new in pairs:
                model = mh.Classifier(name).fit(old.drop(columns=dropped), "label")
                chances = model.predict_proba(new.drop(columns=dropped))[:, 1]
                results.append(judged(new.label, chances))
            show(f"{name}, {title}", results)


if __name__ == "__main__":
    main()
