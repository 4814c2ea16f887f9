"""Scoring requests beside Vowpal Wabbit, and the size, opening time and error of an export."""

import argparse
import string
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import vowpalwabbit

import manyhot as mh
from benchmarks.common.criteo_log import chunks
from benchmarks.common.processes import manyhot
from benchmarks.common.table import Table, ratio_text, time_text
from benchmarks.serving._models import (
    CANDIDATES,
    ROWS,
    candidate_requests,
    deep_model,
    exported,
    linear_model,
    peer_model,
)

REQUESTS = 20_000
PEER = "VW"


def as_line(row: Mapping[str, Any]) -> str:
    cells = ("" if value is None else value for value in row.values())
    return "| " + " ".join(map("{}{}".format, string.ascii_letters, cells))


def latencies(
    table: Table, title: str, contenders: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]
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
    for name, times in samples.items():
        median, tail = np.percentile(times, [50, 99])
        speed = ratio_text(np.median(samples[PEER]) / median)
        table.row(title, name, time_text(median), time_text(tail), speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    options = parser.parse_args()
    trained = linear_model(options.rows)
    export = exported(trained)

    load = mh.Classifier.load
    started = time.perf_counter()
    linear = load(export)
    opened = time.perf_counter() - started
    size = sum(path.stat().st_size for path in export.iterdir())
    ids = manyhot("inspect", export)["ids"]
    print(f"\nThe export: {ids:,} IDs, {size / ids:.1f} bytes each, opened in {time_text(opened)}.")
    new_rows = next(chunks(2 * REQUESTS, seed=1)).drop_columns("label")
    changes = linear.predict_proba(new_rows) - load(trained).predict_proba(new_rows)
    print(f"It changes a probability by at most {np.abs(changes).max():.1e}.")

    deepfm = load(exported(deep_model()))
    peer = vowpalwabbit.Workspace(f"-i {peer_model(options.rows)} -t --link logistic --quiet")
    table = Table("Request", "Model", "Median", "99th percentile", "Speed against VW")
    rows = new_rows.to_pylist()
    lines = [as_line(row) for row in rows]
    singles = [[row] for row in rows[:REQUESTS]]
    latencies(
        table,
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
        table,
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
        table,
        f"{CANDIDATES} candidates",
        {
            PEER: (lambda x: [*map(peer.predict, x)], whole_rows),
            "linear": (lambda x: linear.predict_proba(x[1], context=x[0]), ranked),
            "deepfm": (lambda x: deepfm.predict_proba(x[1], context=x[0]), ranked),
        },
    )


if __name__ == "__main__":
    main()
