"""Every public feature on a small and a large input, beside a peer.

The inputs differ from those of the other scripts, and no default was chosen on them.
"""

import argparse
import importlib
import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

from benchmarks.common.table import Table, ratio_text, time_text
from benchmarks.common.timing import OURS, measure

INTERFACES = "command", "estimator", "layer", "operator"
SECONDS_PER_TURN = 0.03


def print_rows(interface: str, only: str, rounds: int, table: Table) -> None:
    module = importlib.import_module(f"benchmarks.overview.cases.{interface}")
    cells = defaultdict(list)
    for large in (False, True):
        # A peer that stands beside several features is timed with the first.
        peer_seconds = {}
        with tempfile.TemporaryDirectory() as folder:
            for case in module.cases(large, Path(folder)):
                if not re.search(only, case.feature):
                    continue
                calls = {OURS: case.ours}
                if case.theirs not in peer_seconds:
                    calls[case.peer] = case.theirs
                # A process has nothing to warm up, and the median drops a round that compiles.
                warm_up = interface != "command"
                seconds = measure(calls, rounds=rounds, seconds=SECONDS_PER_TURN, warm_up=warm_up)
                theirs = peer_seconds.setdefault(case.theirs, seconds.get(case.peer))
                ratio = ratio_text(theirs / seconds[OURS])
                cells[case.feature, case.peer] += time_text(seconds[OURS]), ratio
    table.row(f"**{interface.capitalize()}**", *[""] * 5)
    for names, figures in cells.items():
        table.row(*names, *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interfaces", nargs="*", default=INTERFACES)
    parser.add_argument("--only", default="", help="time the features whose names match this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    table = Table("Feature", "Peer", "Small", "Speed", "Large", "Speed")
    for interface in options.interfaces:
        print_rows(interface, options.only, options.rounds, table)


if __name__ == "__main__":
    main()
