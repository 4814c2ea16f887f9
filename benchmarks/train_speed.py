"""Whole-process time and peak memory of `manyhot train`, beside Vowpal Wabbit's.

    python benchmarks/train_speed.py FOLDER

FOLDER takes 4 GB of generated logs, which later runs reuse.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from timing import describe_machine

MANYHOT = [sys.executable, "-m", "manyhot"]
VOWPAL_WABBIT = [sys.executable, "-m", "vowpalwabbit"]


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: bytes


def run(command: list[str | Path], **environment: str) -> Run:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    seconds, cpu_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return Run(seconds, cpu_seconds, usage.ru_maxrss * 1024, output)


def generate(folder: Path, rows: int) -> dict[str, Path]:
    from criteo_log import write_logs

    return write_logs(folder, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    # In a process of its own, since children inherit their parent's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        logs = pool.submit(generate, options.folder, options.rows).result()
    model = options.folder / "model"

    def train(*arguments: str | Path) -> Run:
        shutil.rmtree(model, ignore_errors=True)
        return run([*MANYHOT, "train", *arguments, "--label", "label", "--out", model, "--json"])

    peer = [*VOWPAL_WABBIT, "-d", logs["vw"], "--ftrl", "-b", "24", "--loss_function", "logistic"]
    contenders = {
        "vw --ftrl -b 24": lambda: run([*peer, "--quiet", "-f", options.folder / "model.vw"]),
        "manyhot, TSV": lambda: train(logs["tsv"]),
        "manyhot, TSV, one thread": lambda: train(logs["tsv"], "--threads", "1"),
        "manyhot, VW text": lambda: train(logs["vw"]),
        "manyhot, Parquet": lambda: train(logs["parquet"]),
    }
    summary = json.loads(train(logs["tsv"]).output)
    print(describe_machine())
    print(f"{summary['rows']:,} rows, {summary['ids']:,} IDs, loss {summary['log_loss']:.4f}")
    rounds = [{name: go() for name, go in contenders.items()} for _ in range(options.rounds)]
    medians = {name: statistics.median(r[name].seconds for r in rounds) for name in contenders}
    for name, seconds in medians.items():
        ratio = medians["vw --ftrl -b 24"] / seconds
        peak = max(r[name].peak_bytes for r in rounds) / 1e6
        each = " ".join(f"{r[name].seconds:.2f}" for r in rounds)
        print(f"{name:<28}{seconds:6.2f} s {ratio:5.2f} times VW {peak:6.0f} MB   ({each})")

    tenfold = train(*[logs["tsv"]] * 10)
    print(f"the TSV ten times over: {tenfold.seconds:.1f} s, {tenfold.peak_bytes / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as empty:
        print(f"demo, compiling: {run([*MANYHOT, 'demo'], NUMBA_CACHE_DIR=empty).seconds:.1f} s")
    print(f"--help: {statistics.median(run([*MANYHOT, '--help']).seconds for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
