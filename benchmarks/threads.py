"""Speed against threads on this machine, for whole processes, beside Vowpal Wabbit.

    python benchmarks/threads.py FOLDER [--jobs linear stack predict ranks] [--files 4]

FOLDER takes 3 GB of generated logs for each file of 5 million rows, which later runs reuse.
`ranks` trains the linear model under torchrun, with one thread on each rank.
"""

import argparse
import json
import multiprocessing
import shlex
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from criteo_log import write_logs
from timing import describe_machine
from train_ranks import torchrun
from train_speed import MANYHOT, VOWPAL_WABBIT, Run, run

from manyhot.threads import usable_cores

JOBS = ["linear", "stack", "deepfm", "predict", "eval", "ranks"]
ROWS, COMPILING_ROWS = 5_000_000, 700_000


def generate(folder: Path, rows: int, files: int) -> list[dict[str, Path]]:
    """In other processes, since children inherit their parent's peak memory."""
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(write_logs, [folder] * files, [rows] * files, range(files)))


def ours(job: str, threads: int, logs: list[Path], folder: Path) -> Run:
    if job in ("predict", "eval"):
        out = ["--out", folder / "predictions.csv"] if job == "predict" else []
        return run([*MANYHOT, job, folder / "linear", *logs, *out, "--threads", str(threads)])
    train = ["train", *logs, "--label", "label", "--out", folder / job, "--overwrite", "--json"]
    if job == "ranks":
        return run([*torchrun(threads), *train, "--threads", "1"], GLOO_SOCKET_IFNAME="lo")
    return run([*MANYHOT, *train, "--model", job, "--threads", str(threads)])


def peer_seconds(job: str, logs: list[Path], folder: Path) -> float:
    """It learns and scores on one core whatever the machine, and reads one file or a pipe."""
    model, peer = folder / "model.vw", [*VOWPAL_WABBIT, "--loss_function", "logistic", "--quiet"]
    if job == "linear":
        peer += ["--ftrl", "-b", "24", "-f", str(model)]
    else:
        peer += ["-t", "-i", str(model)]
    if job == "predict":
        peer += ["--link", "logistic", "-p", str(folder / "predictions.txt")]
    if len(logs) == 1:
        return run([*peer, "-d", logs[0]]).seconds
    piped = f"cat {shlex.join(map(str, logs))} | {shlex.join(peer)} -d /dev/stdin"
    return run(["sh", "-c", piped]).seconds


def report(job: str, threads: int, runs: list[Run], peer: float | None) -> None:
    seconds = statistics.median(done.seconds for done in runs)
    busy = statistics.median(done.cpu_seconds / done.seconds for done in runs)
    peak = max(done.peak_bytes for done in runs) / 1e6
    line = f"{job:<8}{threads:3} {seconds:6.2f} s {busy:5.1f} cores busy {peak:6.0f} MB"
    if peer:
        line += f" {peer / seconds:5.1f} times VW"
    if runs[0].output.startswith(b"{"):
        line += f"   loss {json.loads(runs[0].output)['log_loss']!r}"
    print(line, flush=True)


def main() -> None:
    cores = usable_cores()
    doublings = sorted({*(2**n for n in range(cores.bit_length())), cores})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["linear", "stack", "predict"])
    parser.add_argument("--threads", nargs="+", type=int, default=doublings)
    parser.add_argument("--rows", type=int, default=ROWS, help="in each file")
    parser.add_argument("--files", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--compiled", action="store_true", help="skip the untimed first runs")
    options = parser.parse_args()
    folder = options.folder
    logs = generate(folder, options.rows, options.files)
    own_logs, peer_logs = ([log[kind] for log in logs] for kind in ("tsv", "vw"))
    if {"predict", "eval"} & {*options.jobs} and "linear" not in options.jobs:
        sys.exit("predict and eval score the model of the job linear")
    print(f"{describe_machine()}; {options.rows * options.files:,} rows")
    for job in sorted(options.jobs, key=JOBS.index):
        if not options.compiled:
            ours(job, 2, [generate(folder, COMPILING_ROWS, 1)[0]["tsv"]], folder)
        has_peer = job in ("linear", "predict", "eval") and not options.no_peer
        peer = peer_seconds(job, peer_logs, folder) if has_peer else None
        if peer:
            print(f"{job:<8} VW {peer:6.2f} s")
        rounds = [
            [ours(job, threads, own_logs, folder) for threads in options.threads]
            for _ in range(options.rounds)
        ]
        for threads, runs in zip(options.threads, zip(*rounds, strict=True), strict=True):
            report(job, threads, list(runs), peer)


if __name__ == "__main__":
    main()
