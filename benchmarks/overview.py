"""Every public feature on a small and a large input, beside a peer, as one table in Markdown.

    python benchmarks/overview.py [command] [estimator] [layer] [operator] [--only PATTERN]

The inputs differ from those of the other scripts, and no default was chosen on them. It needs the
`dev` and `bench` extras.
"""

import argparse
import importlib
import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

from timing import OURS, describe_machine, measure

INTERFACES = "command", "estimator", "layer", "operator"
SECONDS_PER_TURN = 0.03


def time_text(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{number_text(seconds * scale)} {unit}"


def number_text(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.1f}" if number >= 1 else f"{number:.2f}"


def print_rows(interface: str, only: str, rounds: int) -> None:
    cells = defaultdict(list)
    for large in (False, True):
        # A peer that stands beside several features is timed with the first.
        peer_seconds = {}
        with tempfile.TemporaryDirectory() as folder:
            for case in importlib.import_module(f"cases.{interface}").cases(large, Path(folder)):
                if not re.search(only, case.feature):
                    continue
                calls = {OURS: case.ours}
                if case.theirs not in peer_seconds:
                    calls[case.peer] = case.theirs
                # A process has nothing to warm up, and the median drops a round that compiles.
                warm_up = interface != "command"
                seconds = measure(calls, rounds=rounds, seconds=SECONDS_PER_TURN, warm_up=warm_up)
                theirs = peer_seconds.setdefault(case.theirs, seconds.get(case.peer))
                ratio = f"{number_text(theirs / seconds[OURS])}×"  # noqa: RUF001
                cells[case.feature, case.peer] += time_text(seconds[OURS]), ratio
    print(f"| **{interface.capitalize()}** | | | | | |")
    for names, figures in cells.items():
        print("|", " | ".join([*names, *figures]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interfaces", nargs="*", default=INTERFACES)
    parser.add_argument("--only", default="", help="time the features whose names match this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{describe_machine()}\n")
    print("| Feature | Peer | Small | Speed | Large | Speed |\n|---|---|--:|--:|--:|--:|")
    for interface in options.interfaces:
        print_rows(interface, options.only, options.rounds)


if __name__ == "__main__":
    main()
