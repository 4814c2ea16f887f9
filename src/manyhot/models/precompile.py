"""Compile the linear model's kernels in a second process, while the first compiles its readers.

Numba compiles one kernel at a time, and the two processes share their cache on disk.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.features.schema import Column, Schema
from manyhot.data.selection import Layout
from manyhot.kernels.compiler.jit import on_first_compile
from manyhot.models.kinds import DEFAULT_KIND
from manyhot.models.linear.learner import learn_sample
from manyhot.models.losses import DEFAULT_LOSS
from manyhot.models.metrics import Metrics
from manyhot.models.model import Model
from manyhot.models.scoring import ScoringModel

# Enough for the table to grow, and for the priors to take a step.
_ROWS = 100


@contextlib.contextmanager
def precompiling(threads: int) -> Iterator[None]:
    """Within this context, the first kernel that is missing from the cache starts that process."""
    with contextlib.ExitStack() as stack:

        def start() -> None:
            # With -P, it imports nothing from the working directory.
            command = [sys.executable, "-P", "-m", __name__]
            silent = subprocess.DEVNULL
            with contextlib.suppress(OSError):
                process = subprocess.Popen(command, stdin=silent, stdout=silent, stderr=silent)
                stack.enter_context(process)
                stack.callback(process.terminate)

        if threads > 1:
            stack.enter_context(on_first_compile(start))
        yield


def precompile_kernels() -> None:
    """Learn and score some rows, without reading any text."""
    layout = Layout("csv", ("label", "id"))
    schema = Schema(("label",), None, (Column("id", "id"),), (), layout, DEFAULT_LOSS, (0, 1))
    features = np.zeros(_ROWS, np.int32), np.arange(_ROWS), np.ones(_ROWS, np.float32)
    labels = (np.arange(_ROWS) % 2).astype(np.float32)
    rows = Batch(np.arange(_ROWS + 1), *features, labels, np.ones(_ROWS))
    learner, outputs = learn_sample(schema, rows)
    Metrics(learner.loss).add(outputs, rows.labels, rows.weights)
    saved = Model(DEFAULT_KIND, learner).set_aside()
    ScoringModel.of(saved).outputs_and_rows(rows)


if __name__ == "__main__":
    precompile_kernels()
