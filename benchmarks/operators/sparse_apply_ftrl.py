"""FTRL on 100,000 of 2 million rows, beside TensorFlow's ResourceSparseApplyFtrl.

TensorFlow lives in an environment of its own, whose Python `--tensorflow` names. Without that,
only our time is shown.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable

import numpy as np

from benchmarks.common.timing import OURS, SpeedTable, measure

ROWS, TOUCHED, BATCHES = 2_000_000, 100_000, 8
SETTINGS = {"lr": 0.05, "l1": 0.001, "l2": 0.01, "lr_power": -0.5}
CASES = [(1, False), (16, False), (64, False), (16, True)]

Step = Callable[[], object]


def batches(width: int, repeats: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Steps take these in turn, so that the touched rows are not left in the cache."""
    random = np.random.default_rng(0)
    shape = (TOUCHED,) if width == 1 else (TOUCHED, width)
    return [
        (random.standard_normal(shape, np.float32), random.choice(ROWS, TOUCHED, replace=repeats))
        for _ in range(BATCHES)
    ]


def our_step(width: int, repeats: bool) -> Step:
    import torch

    import manyhot as mh

    data = [tuple(map(torch.tensor, batch)) for batch in batches(width, repeats)]
    state = [torch.full((ROWS, *data[0][0].shape[1:]), value) for value in (0.0, 0.1, 0.0)]
    stream = itertools.cycle(data)
    return lambda: mh.sparse_apply_ftrl(*state, *next(stream), **SETTINGS)


def tensorflow_steps(width: int, repeats: bool) -> dict[str, Step]:
    import tensorflow as tf

    data = [tuple(map(tf.constant, batch)) for batch in batches(width, repeats)]
    var, accum, linear = (
        tf.Variable(tf.fill((ROWS, *data[0][0].shape[1:]), x)) for x in (0.0, 0.1, 0.0)
    )
    fixed = {name: tf.constant(value) for name, value in SETTINGS.items()}
    fixed |= {"var": var.handle, "accum": accum.handle, "linear": linear.handle}

    def apply(grad: object, indices: object) -> None:
        tf.raw_ops.ResourceSparseApplyFtrl(grad=grad, indices=indices, **fixed)

    stream, graph = itertools.cycle(data), tf.function(apply)
    return {
        "TensorFlow, eager": lambda: apply(*next(stream)),
        "TensorFlow, tf.function": lambda: graph(*next(stream)),
    }


def serve_tensorflow(width: int, repeats: bool) -> None:
    """Time one turn for each line of input, so that the two processes alternate."""
    steps = tensorflow_steps(width, repeats)
    for _ in sys.stdin:
        print(json.dumps(measure(steps, rounds=1)), flush=True)


def beside_tensorflow(python: str, width: int, repeats: bool) -> dict[str, float]:
    step, turns = our_step(width, repeats), []
    command = [python, "-m", __spec__.name, "--serve", str(width), str(int(repeats))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}, **pipes) as peer:
        for _ in range(5):
            print(file=peer.stdin, flush=True)
            theirs = json.loads(peer.stdout.readline())
            turns.append(measure({OURS: step}, rounds=1) | theirs)
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorflow", metavar="PYTHON")
    parser.add_argument("--serve", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve_tensorflow(options.serve[0], bool(options.serve[1]))
        return
    table = SpeedTable("Width, indices")
    for width, repeats in CASES:
        if options.tensorflow:
            seconds = beside_tensorflow(options.tensorflow, width, repeats)
        else:
            seconds = measure({OURS: our_step(width, repeats)})
        table.add(f"{width}, {'some repeated' if repeats else 'distinct'}", seconds)


if __name__ == "__main__":
    main()
