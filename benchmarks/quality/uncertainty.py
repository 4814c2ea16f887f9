"""How often the true logit of a generated row lies within two of the stated deviations."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import manyhot as mh
from benchmarks.common.table import Table
from manyhot.data.synthetic import write_synthetic_log

TEST_ROWS = 100_000
IDS_PER_COLUMN = (3, 30, 300, 3_000, 30_000, 300_000)


def demo_log(rows: int, day: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Users and items, and two amounts whose smooth effects the model can only follow in steps."""
    with tempfile.TemporaryDirectory() as folder:
        logits, _ = write_synthetic_log(Path(folder, "log.csv"), rows, day)
        return pd.read_csv(Path(folder, "log.csv"), dtype={"user": str}), logits


def id_log(rows: int, day: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Columns of IDs alone, which the model can express exactly."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, day])
    logits, columns = np.full(rows, -1.0), {}
    for size in IDS_PER_COLUMN:
        ids = ((size + 1) ** random.random(rows) - 1).astype(int)
        logits += world.normal(0, 0.5, size)[ids]
        columns[f"of {size}"] = np.char.add("v", ids.astype(str))
    return pd.DataFrame(columns | {"click": random.logistic(size=rows) < logits}), logits


def main() -> None:
    table = Table("Log", "Rows", "Covered", "Surest third", "Middle", "Least sure")
    for make in (demo_log, id_log):
        test, true_logits = make(TEST_ROWS, day=2)
        for rows in (5_000, 50_000, 500_000):
            model = mh.Classifier().fit(make(rows, day=1)[0], "click")
            deviations = model.uncertainty(test)
            is_covered = np.abs(model.decision_function(test) - true_logits) < 2 * deviations
            thirds = np.array_split(is_covered[np.argsort(deviations)], 3)
            shares = [f"{part.mean():.1%}" for part in (is_covered, *thirds)]
            table.row(make.__name__, f"{rows:,}", *shares)


if __name__ == "__main__":
    main()
