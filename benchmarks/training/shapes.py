"""Whole-process time on logs of other shapes, beside Vowpal Wabbit.

The generated logs take 4 GB. For the DataFrame the time is that of `fit` alone. With `--older`,
another checkout takes turns too, which shows what a change has cost.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.common.folders import GENERATED, ROOT
from benchmarks.common.processes import MANYHOT, VW_LEARNING, Run, in_other_process, in_turns, run
from benchmarks.common.table import Table, ratio_text, time_text
from benchmarks.common.timing import OURS
from benchmarks.training._shape_logs import SHAPES, Shape, write_shape

FIT = """
import sys, time, manyhot, pandas
rows = pandas.read_parquet(sys.argv[1])
labels, model = rows.pop("label"), manyhot.Classifier()
started = time.perf_counter()
model.fit(rows, labels)
print(time.perf_counter() - started)
"""


def train(shape: Shape, checkout: Path, name: str) -> Run:
    log, source = shape.paths(GENERATED)[0], str(checkout.resolve() / "src")
    if shape.is_frame:
        done = run([sys.executable, "-c", FIT, log], PYTHONPATH=source)
        return replace(done, seconds=float(done.output))
    options = "--label", "label", "--out", GENERATED / name, "--overwrite", *shape.options
    return run([*MANYHOT, "train", log, *options], PYTHONPATH=source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--older", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    peers = ["VW", "older"] if options.older else ["VW"]
    table = Table("Shape", "Rows", "Time", *(f"Speed against {peer}" for peer in peers))
    for name in options.only:
        shape = SHAPES[name]
        in_other_process(write_shape, name, GENERATED)
        contenders = {OURS: partial(train, shape, ROOT, OURS)}
        if shape.has_peer:
            files = "-d", shape.paths(GENERATED)[1], "-f", GENERATED / "model.vw"
            contenders["VW"] = partial(run, [*VW_LEARNING, *files])
        if options.older:
            contenders["older"] = partial(train, shape, options.older, "older")
        runs = in_turns(contenders, options.rounds)
        ours = runs[OURS].seconds
        speeds = [ratio_text(runs[peer].seconds / ours) if peer in runs else "" for peer in peers]
        table.row(name, f"{shape.rows:,}", time_text(ours), *speeds)


if __name__ == "__main__":
    main()
