"""The test loss of `manyhot train` on several ranks, beside that of one process.

    python benchmarks/train_ranks.py FOLDER [--ranks 2 8 16]

FOLDER takes the generated logs: a long one, plain and compressed, and one of correlated columns.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from command import manyhot
from criteo_log import write_logs
from isal import igzip
from timing import describe_machine
from train_speed import MANYHOT, run

TEST_ROWS = 250_000
WIDE_ROWS, WIDE_COLUMNS, WIDE_CAUSES = 120_000, 300, 10


def torchrun(ranks: int) -> list[str]:
    if ranks == 1:
        return MANYHOT
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    return [sys.executable, *launcher.split(), str(ranks), "-m", "manyhot"]


def write_wide(folder: Path) -> tuple[Path, Path]:
    random = np.random.default_rng(0)
    causes = random.normal(size=(WIDE_ROWS, WIDE_CAUSES))
    values = causes @ random.normal(0, WIDE_CAUSES**-0.5, (WIDE_CAUSES, WIDE_COLUMNS))
    values += random.normal(0, 0.5, values.shape)
    frame = pd.DataFrame((2 * values).clip(-6, 6).round().astype(int)).add_prefix("c")
    logits = values @ random.normal(0, 0.06, WIDE_COLUMNS) - 1
    frame["label"] = (random.logistic(size=WIDE_ROWS) < logits).astype(int)
    paths = folder / "wide.train.csv", folder / "wide.test.csv"
    cut = WIDE_ROWS * 5 // 6
    frame[:cut].to_csv(paths[0], index=False)
    frame[cut:].to_csv(paths[1], index=False)
    return paths


def write_long(folder: Path, rows: int) -> tuple[Path, Path, Path]:
    plain = write_logs(folder, rows)["tsv"]
    packed = plain.with_suffix(".tsv.gz")
    if not packed.exists():
        with plain.open("rb") as source, igzip.open(packed, "wb", 1) as target:
            shutil.copyfileobj(source, target)
    return plain, packed, write_logs(folder, TEST_ROWS, seed=99)["tsv"]


def compare(name: str, train: Path, test: Path, model: Path, sizes: list[int]) -> None:
    for ranks in sizes:
        options = "--label", "label", "--threads", "1", "--json", "--out", model, "--overwrite"
        command = [*torchrun(ranks), "train", train, *options]
        done = run(command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        loss, seconds = manyhot("eval", model, test)["log_loss"], json.loads(done.output)["seconds"]
        print(
            f"{name:<12}{ranks:3} ranks: loss {loss:.4f}, process {done.seconds:5.1f} s, "
            f"training alone {seconds:5.1f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 8, 16])
    parser.add_argument("--logs", nargs="+", default=["plain", "compressed", "correlated"])
    options = parser.parse_args()
    print(describe_machine())
    plain, packed, test = write_long(options.folder, options.rows)
    for name in options.logs:
        pairs = {"plain": (plain, test), "compressed": (packed, test)}
        logs = pairs.get(name) or write_wide(options.folder)
        compare(name, *logs, options.folder / f"ranks-{name}", options.ranks)


if __name__ == "__main__":
    main()
