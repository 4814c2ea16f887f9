"""The test loss of `manyhot train` on several ranks, beside that of one process.

The logs are a long one, plain and compressed, and one of correlated columns.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from isal import igzip

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import MANYHOT, manyhot, run, torchrun
from benchmarks.common.table import Table, time_text

TEST_ROWS = 250_000
WIDE_ROWS, WIDE_COLUMNS, WIDE_CAUSES = 120_000, 300, 10


def write_wide() -> tuple[Path, Path]:
    random = np.random.default_rng(0)
    causes = random.normal(size=(WIDE_ROWS, WIDE_CAUSES))
    values = causes @ random.normal(0, WIDE_CAUSES**-0.5, (WIDE_CAUSES, WIDE_COLUMNS))
    values += random.normal(0, 0.5, values.shape)
    frame = pd.DataFrame((2 * values).clip(-6, 6).round().astype(int)).add_prefix("c")
    logits = values @ random.normal(0, 0.06, WIDE_COLUMNS) - 1
    frame["label"] = (random.logistic(size=WIDE_ROWS) < logits).astype(int)
    paths = GENERATED / "wide.train.csv", GENERATED / "wide.test.csv"
    cut = WIDE_ROWS * 5 // 6
    frame[:cut].to_csv(paths[0], index=False)
    frame[cut:].to_csv(paths[1], index=False)
    return paths


def write_long(rows: int) -> tuple[Path, Path, Path]:
    plain = write_logs(rows)["tsv"]
    packed = plain.with_suffix(".tsv.gz")
    if not packed.exists():
        with plain.open("rb") as source, igzip.open(packed, "wb", 1) as target:
            shutil.copyfileobj(source, target)
    return plain, packed, write_logs(TEST_ROWS, seed=99)["tsv"]


def compare(name: str, train: Path, test: Path, sizes: list[int], table: Table) -> None:
    model = GENERATED / "ranks"
    for ranks in sizes:
        options = "--label", "label", "--threads", "1", "--json", "--out", model, "--overwrite"
        launcher = MANYHOT if ranks == 1 else torchrun(ranks, "manyhot")
        command = [*launcher, "train", train, *options]
        done = run(command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        loss, seconds = manyhot("eval", model, test)["log_loss"], json.loads(done.output)["seconds"]
        table.row(name, ranks, f"{loss:.4f}", time_text(done.seconds), time_text(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 8])
    parser.add_argument("--logs", nargs="+", default=["plain", "compressed", "correlated"])
    options = parser.parse_args()
    plain, packed, test = write_long(options.rows)
    table = Table("Log", "Ranks", "Test log loss", "Whole process", "Training alone")
    for name in options.logs:
        pairs = {"plain": (plain, test), "compressed": (packed, test)}
        logs = pairs.get(name) or write_wide()
        compare(name, *logs, options.ranks, table)


if __name__ == "__main__":
    main()
