"""Whole-process time and peak memory of `manyhot train` on each format, beside Vowpal Wabbit.

The generated logs take 4 GB.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import MANYHOT, VW_LEARNING, Run, in_turns, run
from benchmarks.common.table import Table, bytes_text, ratio_text, time_text


def train(log: Path, *options: str) -> Run:
    out = "--out", GENERATED / "model", "--overwrite", "--json"
    return run([*MANYHOT, "train", log, "--label", "label", *out, *options])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logs = write_logs(options.rows)
    contenders = {
        "VW": partial(run, [*VW_LEARNING, "-d", logs["vw"], "-f", GENERATED / "model.vw"]),
        "TSV": partial(train, logs["tsv"]),
        "TSV, on one thread": partial(train, logs["tsv"], "--threads", "1"),
        "VW's text": partial(train, logs["vw"]),
        "Parquet": partial(train, logs["parquet"]),
        "TSV, `--model stack`": partial(train, logs["tsv"], "--model", "stack"),
    }
    runs = in_turns(contenders, options.rounds)
    table = Table("Log", "Time", "Speed against VW", "Peak memory")
    for name, done in runs.items():
        speed = ratio_text(runs["VW"].seconds / done.seconds)
        table.row(name, time_text(done.seconds), speed, bytes_text(done.peak_bytes))

    summary = json.loads(runs["TSV"].output)
    print(f"\n{summary['rows']:,} rows, {summary['ids']:,} IDs, loss {summary['log_loss']:.4f}")
    with tempfile.TemporaryDirectory() as empty:
        compiling = run([*MANYHOT, "demo"], NUMBA_CACHE_DIR=empty)
    print(f"`manyhot demo`, with no kernel compiled yet: {time_text(compiling.seconds)}")


if __name__ == "__main__":
    main()
