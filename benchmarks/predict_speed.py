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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    folder = options.folder
    logs = write_logs(folder, options.rows)
    prepare_linear(folder, options.rows)

    peer = [*VOWPAL_WABBIT, "-d", logs["vw"], "-t", "-i", folder / "serving.vw", "--quiet"]
    peer += ["--loss_function", "logistic"]
    predict = [*MANYHOT, "predict", folder / "linear", logs["tsv"], "--out"]
    commands = {
        "vw -t -p": [*peer, "--link", "logistic", "-p", folder / "predictions.txt"],
        "predict": [*predict, folder / "predictions.csv"],
        "vw -t": peer,
        "eval": [*MANYHOT, "eval", folder / "linear", logs["tsv"]],
    }
    short_log = write_logs(folder, DEEP_ROWS)["tsv"]
    for name in ("predict", "eval"):
        # This compiles what is missing.
        run([short_log if word == logs["tsv"] else word for word in commands[name]])
    print(describe_machine())
    rounds = [{name: run(x).seconds for name, x in commands.items()} for _ in range(options.rounds)]
    for name in commands:
        if name.startswith("vw"):
            peer_name = name
        ratio = statistics.median(times[peer_name] / times[name] for times in rounds)
        each = " ".join(f"{times[name]:.2f}" for times in rounds)
        print(f"{name:<18}{ratio:5.2f} times VW   ({each} s)")


if __name__ == "__main__":
    main()
