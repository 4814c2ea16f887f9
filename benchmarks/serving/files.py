"""Whole-process time of `manyhot predict` and `manyhot eval`, beside Vowpal Wabbit's test mode."""

import argparse
from functools import partial

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import MANYHOT, VW_LOGISTIC, in_turns, run
from benchmarks.common.timing import OURS, SpeedTable
from benchmarks.serving._models import ROWS, linear_model, peer_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logs = write_logs(options.rows)
    ours = linear_model(options.rows), logs["tsv"]
    peer = [*VW_LOGISTIC, "-t", "-i", peer_model(options.rows), "-d", logs["vw"]]
    commands = {
        "`predict --out FILE.csv`": {
            OURS: [*MANYHOT, "predict", *ours, "--out", GENERATED / "predictions.csv"],
            "VW": [*peer, "--link", "logistic", "-p", GENERATED / "predictions.txt"],
        },
        "`eval`": {OURS: [*MANYHOT, "eval", *ours], "VW": peer},
    }
    table = SpeedTable("Command")
    for title, pair in commands.items():
        runs = in_turns({name: partial(run, words) for name, words in pair.items()}, options.rounds)
        table.add(title, {name: done.seconds for name, done in runs.items()})


if __name__ == "__main__":
    main()
