"""Whole-process time against the number of threads.

The generated logs take 3 GB for each file of 5 million rows. `predict` and `eval` score the model
that the job `linear` has left.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import MANYHOT, Run, in_turns, run
from benchmarks.common.table import Table, bytes_text, time_text

JOBS = ["linear", "stack", "deepfm", "predict", "eval"]


def ours(job: str, threads: int, logs: list[Path]) -> Run:
    model = GENERATED / "threads"
    if job == "predict":
        arguments = [job, model / "linear", *logs, "--out", GENERATED / "predictions.csv"]
    elif job == "eval":
        arguments = [job, model / "linear", *logs, "--json"]
    else:
        out = "--out", model / job, "--overwrite", "--json"
        arguments = ["train", *logs, "--label", "label", "--model", job, *out]
    return run([*MANYHOT, *arguments, "--threads", threads])


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    doublings = sorted({*(2**n for n in range(cores.bit_length())), cores})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["linear", "stack", "predict"])
    parser.add_argument("--threads", nargs="+", type=int, default=doublings)
    parser.add_argument("--rows", type=int, default=5_000_000, help="in each file")
    parser.add_argument("--files", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logs = [write_logs(options.rows, seed)["tsv"] for seed in range(options.files)]
    table = Table("Job", "Threads", "Time", "Cores busy", "Peak memory", "Log loss, every digit")
    for job in sorted(options.jobs, key=JOBS.index):
        contenders = {threads: partial(ours, job, threads, logs) for threads in options.threads}
        for threads, done in in_turns(contenders, options.rounds).items():
            busy = f"{done.cpu_seconds / done.seconds:.1f}"
            loss = "" if job == "predict" else json.loads(done.output)["log_loss"]
            table.row(
                job, threads, time_text(done.seconds), busy, bytes_text(done.peak_bytes), loss
            )


if __name__ == "__main__":
    main()
