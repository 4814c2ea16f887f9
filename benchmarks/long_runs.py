"""Calibration with thinned negatives, and memory over 30 days of changing IDs.

    python benchmarks/long_runs.py FOLDER

FOLDER takes the generated logs, which later runs reuse.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from command import train_and_test
from criteo_log import write_logs

from manyhot.data.log import Log
from manyhot.evaluation.evaluate import evaluate
from manyhot.training.job import Job
from manyhot.training.options import SaveOptions, TrainOptions
from manyhot.training.run import fit_and_save

DAYS, ROWS_PER_DAY, DAYS_KEPT = 30, 20_000, 5
ITEMS, NEW_ITEMS_PER_DAY = 2_000, 400


def thinning(folder: Path, rows: int, kind: str) -> None:
    logs = write_logs(folder, rows)["tsv"], write_logs(folder, 200_000, seed=1)["tsv"]
    print(f"\n{kind:<22}{'calibration':>12}{'log loss':>10}{'IDs':>12}")
    for rate in (1, 0.1):
        with tempfile.TemporaryDirectory() as model:
            options = "--label", "label", "--model", kind, "--negative-rate", rate
            summary, scores = train_and_test(*logs, Path(model), *options)
        figures = f"{scores['calibration']:12.4f}{scores['log_loss']:10.4f}{summary['ids']:12,}"
        print(f"--negative-rate {rate:<6}{figures}", flush=True)


def write_day(path: Path, day: int) -> Path:
    """Items live for five days, and visits for one."""
    random = np.random.default_rng(day)
    effects = np.random.default_rng(999).normal(size=ITEMS + (DAYS + 1) * NEW_ITEMS_PER_DAY)
    items = day * NEW_ITEMS_PER_DAY + random.integers(ITEMS, size=ROWS_PER_DAY)
    visits = random.integers(ROWS_PER_DAY // 2, size=ROWS_PER_DAY)
    labels = (random.logistic(size=ROWS_PER_DAY) < effects[items] - 1.5).astype(int)
    rows = (
        f"{y},i{item},v{day}-{visit}\n"
        for y, item, visit in zip(labels, items, visits, strict=True)
    )
    path.write_text("label,item,visit\n" + "".join(rows))
    return path


def forgetting(kind: str) -> None:
    shown = (5, 10, 20, DAYS)
    print(f"\n{kind:<22}" + "".join(f"{f'day {day}':>10}" for day in shown) + "  next day's loss")
    for idle_rows in (0, DAYS_KEPT * ROWS_PER_DAY):
        with tempfile.TemporaryDirectory() as folder:
            log, model, sizes = Path(folder, "day.csv"), Path(folder, "model"), []
            for day in range(DAYS):
                options = TrainOptions(
                    kind,
                    label="label",
                    epochs=1,
                    forget_after=idle_rows,
                    start_from=model if day else None,
                )
                job = Job(Log([write_day(log, day)]), options)
                sizes.append(fit_and_save(job, model, SaveOptions())["memory_bytes"])
            loss = evaluate(model, Log([write_day(log, DAYS)]))["log_loss"]
        figures = "".join(f"{sizes[day - 1] / 1e6:7.1f} MB" for day in shown)
        print(f"--forget-after {idle_rows:<7}{figures}  {loss:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--models", nargs="+", default=["linear", "deepfm"])
    options = parser.parse_args()
    for kind in options.models:
        thinning(options.folder, options.rows, kind)
        forgetting(kind)


if __name__ == "__main__":
    main()
