"""Whole-process time of `manyhot predict` and `manyhot eval`, beside Vowpal Wabbit's test mode.

    python benchmarks/predict_speed.py FOLDER

FOLDER is that of train_speed.py, whose generated logs this reuses.
"""

import argparse
import statistics
from pathlib import Path

from criteo_log import write_logs
from serving import DEEP_ROWS, prepare_linear
from timing import describe_machine
from train_speed import MANYHOT, VOWPAL_WABBIT, run

COMMANDS = ["predict", "eval"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    options = parser.parse_args()
    folder = options.folder
    logs = write_logs(folder, options.rows)
    prepare_linear(folder, options.rows)

    peer = [*VOWPAL_WABBIT, "-d", logs["vw"], "-t", "-i", folder / "serving.vw", "--quiet"]
    peer += ["--loss_function", "logistic"]
    peers = {
        "predict": [*peer, "--link", "logistic", "-p", folder / "predictions.txt"],
        "eval": peer,
    }
    short_log = write_logs(folder, DEEP_ROWS)["tsv"]
    print(describe_machine())
    for name in options.commands:
        ours = [*MANYHOT, name, folder / "linear"]
        out = ["--out", folder / "predictions.csv"] if name == "predict" else []
        run([*ours, short_log, *out])  # This compiles what is missing.
        pair = peers[name], [*ours, logs["tsv"], *out]
        rounds = [[run(command).seconds for command in pair] for _ in range(options.rounds)]
        ratio = statistics.median(theirs / own for theirs, own in rounds)
        each = ", ".join(f"{theirs:.2f} / {own:.2f}" for theirs, own in rounds)
        print(f"{name:<8}{ratio:5.2f} times VW   ({each} s)", flush=True)


if __name__ == "__main__":
    main()
