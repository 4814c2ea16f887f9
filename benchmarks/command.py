"""Run `manyhot` as a user would, in a process of its own."""

import json
import subprocess
import sys
import time
from pathlib import Path


def manyhot(*arguments: str | float | Path) -> dict:
    """The command's JSON, with the whole process's time as `process_seconds`."""
    started = time.perf_counter()
    out = subprocess.check_output([sys.executable, "-m", "manyhot", *map(str, arguments), "--json"])
    return json.loads(out) | {"process_seconds": time.perf_counter() - started}


def train_and_test(
    train: Path, test: Path, model: Path, *options: str | float
) -> tuple[dict, dict]:
    summary = manyhot("train", train, "--out", model, "--overwrite", *options)
    return summary, manyhot("eval", model, test)
