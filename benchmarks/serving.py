"""Scoring requests beside Vowpal Wabbit, and the size, opening time and error of an export.

    python benchmarks/serving.py FOLDER

FOLDER is that of train_speed.py, whose generated logs this reuses.
"""

import argparse
import string
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import vowpalwabbit
from criteo_log import chunks, write_logs
from timing import describe_machine
from train_speed import MANYHOT, VOWPAL_WABBIT, run

import manyhot as mh

REQUESTS = 20_000
DEEP_ROWS = 200_000
PEER = "vowpalwabbit"
CANDIDATES = 500
CONTEXT_COLUMNS = 30


def prepare_linear(folder: Path, rows: int) -> None:
    logs = write_logs(folder, rows)
    peer = ["--ftrl", "-b", "24", "--loss_function", "logistic", "--quiet"]
    commands = {
        "linear": [*MANYHOT, "train", logs["tsv"], "--label", "label", "--out"],
        "linear-export": [*MANYHOT, "export", folder / "linear", "--out"],
        "serving.vw": [*VOWPAL_WABBIT, "-d", logs["vw"], *peer, "-f"],
    }
    make_missing(folder, commands)


def prepare_deep(folder: Path) -> None:
    log = write_logs(folder, DEEP_ROWS)["tsv"]
    deep = ["--model", "deepfm", "--epochs", "1"]
    commands = {
        "deepfm": [*MANYHOT, "train", log, "--label", "label", *deep, "--out"],
        "deepfm-export": [*MANYHOT, "export", folder / "deepfm", "--out"],
    }
    make_missing(folder, commands)


def make_missing(folder: Path, commands: Mapping[str, list[Any]]) -> None:
    """Run the commands whose results an earlier run did not leave."""
    for name, command in commands.items():
        if not (folder / name).exists():
            run([*command, folder / name])


def as_line(row: Mapping[str, Any]) -> str:
    cells = ("" if value is None else value for value in row.values())
    return "| " + " ".join(map("{}{}".format, string.ascii_letters, cells))


def candidate_requests(rows: list[dict]) -> list[tuple[dict, list[dict]]]:
    """Contexts of the first columns of a row, each with candidates that have the other columns."""
    requests = []
    for start in range(0, len(rows), CANDIDATES):
        items = [[*row.items()] for row in rows[start : start + CANDIDATES]]
        own = [dict(pairs[CONTEXT_COLUMNS:]) for pairs in items]
        requests.append((dict(items[0][:CONTEXT_COLUMNS]), own))
    return requests


def latencies(
    title: str, contenders: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]
) -> None:
    """Each request is new to the caches. Contenders take ten turns."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call, requests in contenders.values():
        call(requests[0])
    for turn in range(10):
        for name, (call, requests) in contenders.items():
            share = len(requests) // 10
            for request in requests[turn * share : (turn + 1) * share]:
                started = time.perf_counter()
                call(request)
                samples[name].append(time.perf_counter() - started)
    print(f"\n{title}")
    for name, times in samples.items():
        median, tail = np.percentile(times, [50, 99]) * 1e6
        ratio = np.median(samples[PEER]) * 1e6 / median
        print(f"  {name:<14} median {median:8.1f} us   99% {tail:8.1f} us   {ratio:5.2f} times VW")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    options = parser.parse_args()
    folder = options.folder
    prepare_linear(folder, options.rows)
    prepare_deep(folder)
    print(describe_machine())

    load = mh.Classifier.load
    started = time.perf_counter()
    linear = load(folder / "linear-export")
    opened = time.perf_counter() - started
    size = sum(path.stat().st_size for path in (folder / "linear-export").iterdir())
    ids = len(linear._predictor.model.known_ids)
    print(f"export: {ids:,} IDs, {size / ids:.1f} bytes each, opened in {opened:.3f} s")
    table = next(chunks(2 * REQUESTS, seed=1)).drop_columns("label")
    whole = load(folder / "linear").predict_proba(table)
    print(
        f"largest change of a probability: {np.abs(linear.predict_proba(table) - whole).max():.1e}"
    )

    deepfm = load(folder / "deepfm-export")
    peer = vowpalwabbit.Workspace(f"-i {folder / 'serving.vw'} -t --link logistic --quiet")
    rows = table.to_pylist()
    lines = [as_line(row) for row in rows]
    singles = [[row] for row in rows[:REQUESTS]]
    latencies(
        "One row",
        {
            PEER: (peer.predict, lines[:REQUESTS]),
            "linear": (linear.predict_proba, singles),
            "deepfm": (deepfm.predict_proba, singles),
        },
    )
    starts = range(REQUESTS, 2 * REQUESTS, 100)
    hundreds = [rows[at : at + 100] for at in starts]
    latencies(
        "100 rows",
        {
            PEER: (lambda x: [*map(peer.predict, x)], [lines[at : at + 100] for at in starts]),
            "linear": (linear.predict_proba, hundreds),
            "deepfm": (deepfm.predict_proba, hundreds),
        },
    )
    ranked = candidate_requests(next(chunks(100_000, seed=2)).drop_columns("label").to_pylist())
    whole_rows = [[as_line(context | row) for row in own] for context, own in ranked]
    latencies(
        f"{CANDIDATES} candidates, {CONTEXT_COLUMNS} columns of context",
        {
            PEER: (lambda x: [*map(peer.predict, x)], whole_rows),
            "linear": (lambda x: linear.predict_proba(x[1], context=x[0]), ranked),
            "deepfm": (lambda x: deepfm.predict_proba(x[1], context=x[0]), ranked),
        },
    )


if __name__ == "__main__":
    main()
