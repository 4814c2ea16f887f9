"""Time training on logs of other shapes, beside an older checkout and Vowpal Wabbit.

    python benchmarks/shapes.py FOLDER OLDER_CHECKOUT [--only NAME ...]

FOLDER takes 4 GB of generated logs, which later runs reuse. Times are of the whole process, with
saving. For the DataFrame they are of `fit` alone.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from shape_logs import SHAPES, Shape, write_shape
from timing import OURS, describe_machine

THIS_CHECKOUT = Path(__file__).parents[1]
OLDER, PEER = "older", "VW"
FIT = """
import sys, time, manyhot, pandas
rows = pandas.read_parquet(sys.argv[1])
labels, model = rows.pop("label"), manyhot.Classifier()
started = time.perf_counter()
model.fit(rows, labels)
print(time.perf_counter() - started)
"""


def run(arguments: list[str | Path], checkout: Path = THIS_CHECKOUT) -> tuple[float, bytes]:
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], env=environment)
    return time.perf_counter() - started, output


def contenders(shape: Shape, folder: Path, older: Path) -> dict[str, Callable[[], float]]:
    """Each returns the seconds that it took."""
    log, peer_log = shape.paths(folder)

    def train(checkout: Path, name: str) -> float:
        if shape.is_frame:
            return float(run(["-c", FIT, log], checkout)[1])
        options = ["--label", "label", "--out", folder / name, "--overwrite", *shape.options]
        return run(["-m", "manyhot", "train", log, *options], checkout)[0]

    found = {OURS: lambda: train(THIS_CHECKOUT, OURS), OLDER: lambda: train(older, OLDER)}
    if shape.has_peer:
        settings = ["--ftrl", "-b", "24", "--loss_function", "logistic", "--quiet"]
        peer = ["-m", "vowpalwabbit", "-d", peer_log, *settings, "-f", folder / "model.vw"]
        found[PEER] = lambda: run(peer)[0]
    return found


def read_into_cache(paths: tuple[Path, Path]) -> None:
    for path in filter(Path.exists, paths):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("older", type=Path)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, default=3, help="those that VW takes part in")
    parser.add_argument("--compiled", action="store_true", help="skip the untimed first runs")
    options = parser.parse_args()
    print(describe_machine())
    for name in options.only:
        shape = SHAPES[name]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_shape, name, options.folder).result()
        found = contenders(shape, options.folder, options.older)
        for contender in () if options.compiled else (OURS, OLDER):
            found[contender]()
        read_into_cache(shape.paths(options.folder))
        rounds = []
        for number in range(options.rounds):
            has_peer = number < options.peer_rounds
            rounds.append({key: go() for key, go in found.items() if has_peer or key != PEER})
        line = f"{name:<12}{shape.rows:>11,} rows"
        medians = {key: statistics.median(x[key] for x in rounds if key in x) for key in rounds[0]}
        for key, seconds in medians.items():
            line += f"   {key} {seconds:5.2f} s"
            if key != OURS:
                line += f" ({seconds / medians[OURS]:.2f} times ours)"
        print(line, flush=True)


if __name__ == "__main__":
    main()
