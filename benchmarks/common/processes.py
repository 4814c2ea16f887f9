"""Run `manyhot` and its peers as a user would, each in a process of its own."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MANYHOT = [sys.executable, "-m", "manyhot"]
VOWPAL_WABBIT = [sys.executable, "-m", "vowpalwabbit", "--quiet"]
VW_LOGISTIC = [*VOWPAL_WABBIT, "--loss_function", "logistic"]
VW_LEARNING = [*VW_LOGISTIC, "--ftrl", "-b", "24"]


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: bytes


def run(command: Sequence[object], **environment: str) -> Run:
    words = [str(word) for word in command]
    started = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"failed: {' '.join(words)}")
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output)


def in_turns(contenders: Mapping[Any, Callable[[], Run]], rounds: int) -> dict[Any, Run]:
    """Each contender's median times, its highest peak and its last output."""
    runs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, go in contenders.items():
            runs[name].append(go())
    return {name: _typical(own) for name, own in runs.items()}


def _typical(runs: list[Run]) -> Run:
    return Run(
        statistics.median(done.seconds for done in runs),
        statistics.median(done.cpu_seconds for done in runs),
        max(done.peak_bytes for done in runs),
        runs[-1].output,
    )


def in_other_process(function: Callable[..., Any], *arguments: object) -> Any:
    """For work that takes much memory, since children inherit their parent's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def torchrun(ranks: int, module: str) -> list[str]:
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    return [sys.executable, *launcher.split(), str(ranks), "-m", module]


def manyhot(*arguments: object) -> dict:
    """The command's JSON, with the whole process's time as `process_seconds`."""
    done = run([*MANYHOT, *arguments, "--json"])
    return json.loads(done.output) | {"process_seconds": done.seconds}


def train_and_test(train: Path, test: Path, model: Path, *options: object) -> tuple[dict, dict]:
    summary = manyhot("train", train, "--out", model, "--overwrite", *options)
    return summary, manyhot("eval", model, test)
