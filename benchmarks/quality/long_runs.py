"""Calibration with thinned negatives, and memory over 30 days of changing IDs."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.processes import train_and_test
from benchmarks.common.table import Table, bytes_text
from manyhot.data.log import Log
from manyhot.evaluation.evaluate import evaluate
from manyhot.evaluation.options import EvalOptions
from manyhot.training.job import Job
from manyhot.training.options import SaveOptions, TrainOptions
from manyhot.training.run import fit_and_save

DAYS, ROWS_PER_DAY, DAYS_KEPT = 30, 20_000, 5
ITEMS, NEW_ITEMS_PER_DAY = 2_000, 400


def thinning(rows: int, kind: str) -> None:
    logs = write_logs(rows)["tsv"], write_logs(200_000, seed=1)["tsv"]
    table = Table(kind, "Calibration", "Log loss", "IDs")
    for rate in (1, 0.1):
        with tempfile.TemporaryDirectory() as model:
            options = "--label", "label", "--model", kind, "--negative-rate", rate
            summary, scores = train_and_test(*logs, Path(model), *options)
        figures = f"{scores['calibration']:.3f}", f"{scores['log_loss']:.4f}", f"{summary['ids']:,}"
        table.row(f"--negative-rate {rate}", *figures)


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
    table = Table(kind, *(f"Day {day}" for day in shown), "Next day's loss")
    for idle_rows in (0, DAYS_KEPT * ROWS_PER_DAY):
        with tempfile.TemporaryDirectory() as folder:
            model, sizes = Path(folder, "model"), []
            for day in range(DAYS):
                options = TrainOptions(
                    kind,
                    label="label",
                    epochs=1,
                    forget_after=idle_rows,
                    start_from=model if day else None,
                )
                job = Job(Log([write_day(Path(folder, f"{day}.csv"), day)]), options)
                sizes.append(fit_and_save(job, model, SaveOptions())["memory_bytes"])
            next_day = Log([write_day(Path(folder, "next.csv"), DAYS)])
            loss = evaluate(model, next_day, EvalOptions())["log_loss"]
        figures = [bytes_text(sizes[day - 1]) for day in shown]
        table.row(f"--forget-after {idle_rows}", *figures, f"{loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--models", nargs="+", default=["linear", "deepfm"])
    options = parser.parse_args()
    for kind in options.models:
        thinning(options.rows, kind)
        forgetting(kind)


if __name__ == "__main__":
    main()
