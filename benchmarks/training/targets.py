"""Whole-process time with ten classes beside Vowpal Wabbit's --oaa, and of two labels beside one.

The rows are those of `criteo_log`, with a class and a second label made from two of their IDs.
"""

import argparse
import zlib
from pathlib import Path

import numpy as np

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import MANYHOT, VOWPAL_WABBIT, Run, in_turns, run
from benchmarks.common.table import Table, time_text

CLASSES = 10
SHARE_OF_NOISE = 0.5


def write_with_targets(logs: dict[str, Path], table: Path, text: Path) -> None:
    random = np.random.default_rng(0)
    with (
        logs["tsv"].open("rb") as rows,
        logs["vw"].open("rb") as lines,
        table.open("wb") as table_out,
        text.open("wb") as text_out,
    ):
        table_out.write(b"class\tsecond\t" + rows.readline())
        for row, line in zip(rows, lines, strict=True):
            cells = row.split(b"\t")
            kind = (zlib.crc32(cells[14]) + zlib.crc32(cells[15]) % 2) % CLASSES
            if random.random() < SHARE_OF_NOISE:
                kind = int(random.integers(CLASSES))
            table_out.write(b"%d\t%d\t%b" % (kind + 1, kind < 3, row))
            text_out.write(b"%d %b" % (kind + 1, line[line.index(b"|") :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    table, text = (GENERATED / f"targets-{options.rows}.{kind}" for kind in ("tsv", "vw"))
    if not text.exists():
        write_with_targets(write_logs(options.rows), table, text)

    def train(arguments: str) -> Run:

        return run(
            [
                *MANYHOT,
                "train",
                table,
                *arguments.split(),
                "--out",
                GENERATED / "model",
                "--overwrite",
            ]
        )

    peer = [*VOWPAL_WABBIT, "-d", text, "--oaa", str(CLASSES), "-b", "24"]
    contenders = {
        "VW": lambda: run([*peer, "-f", GENERATED / "model.vw"]),
        "ten classes": lambda: train("--label class --loss softmax --ignore label --ignore second"),
        "one label": lambda: train("--label label --ignore class --ignore second"),
        "two labels": lambda: train("--label label --label second --ignore class"),
    }
    seconds = {name: done.seconds for name, done in in_turns(contenders, options.rounds).items()}
    table = Table("Target", "Time", "Beside", "Its time")
    for target, other in (("ten classes", "VW"), ("two labels", "one label")):
        table.row(target, time_text(seconds[target]), other, time_text(seconds[other]))


if __name__ == "__main__":
    main()
