"""Whole-process time with ten classes beside Vowpal Wabbit's --oaa, and of two labels beside one.

    python benchmarks/targets_speed.py FOLDER

The rows are those of `criteo_log`, with a class and a second label made from two of their IDs.
"""

import argparse
import shutil
import statistics
import zlib
from pathlib import Path

import numpy as np
from criteo_log import write_logs
from timing import describe_machine
from train_speed import MANYHOT, VOWPAL_WABBIT, Run, run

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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    folder = options.folder
    table, text = (folder / f"targets-{options.rows}.{kind}" for kind in ("tsv", "vw"))
    if not text.exists():
        write_with_targets(write_logs(folder, options.rows), table, text)

    def train(arguments: str) -> Run:
        shutil.rmtree(folder / "model", ignore_errors=True)
        return run([*MANYHOT, "train", table, *arguments.split(), "--out", folder / "model"])

    peer = [*VOWPAL_WABBIT, "-d", text, "--oaa", str(CLASSES), "-b", "24", "--quiet"]
    contenders = {
        "vw --oaa 10": lambda: run([*peer, "-f", folder / "model.vw"]),
        "ten classes": lambda: train("--label class --loss softmax --ignore label --ignore second"),
        "one label": lambda: train("--label label --ignore class --ignore second"),
        "two labels": lambda: train("--label label --label second --ignore class"),
    }
    print(describe_machine())
    rounds = [{name: go() for name, go in contenders.items()} for _ in range(options.rounds)]
    seconds = {name: statistics.median(r[name].seconds for r in rounds) for name in contenders}
    for name in contenders:
        print(f"{name:<14}" + " ".join(f"{r[name].seconds:6.2f}" for r in rounds))
    print(f"ten classes: {seconds['vw --oaa 10'] / seconds['ten classes']:.2f} times VW's speed")
    print(f"two labels: {seconds['two labels'] / seconds['one label']:.2f} times one's time")


if __name__ == "__main__":
    main()
