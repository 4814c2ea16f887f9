"""Train on a synthetic log, where the best possible loss is known."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.log import Log
from manyhot.data.synthetic import write_synthetic_log
from manyhot.errors import InputError
from manyhot.evaluation.evaluate import evaluate
from manyhot.evaluation.options import EvalOptions
from manyhot.models.losses.logistic import Logistic
from manyhot.models.precompile import precompiling
from manyhot.progress import OnProgress
from manyhot.training.job import Job
from manyhot.training.options import SaveOptions, TrainOptions
from manyhot.training.run import fit_and_save

TRAINING_ROWS = 500_000
HELD_OUT_ROWS = 100_000


@dataclass(frozen=True)
class HeldOutLosses:
    constant: float | None
    model: float | None
    best: float | None


def run_demo(
    on_progress: OnProgress, save: Path | None = None
) -> tuple[dict[str, Any], HeldOutLosses]:
    """The logs are kept in `save`, if that is given."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = (Path(save or folder, name) for name in ("day1.csv", "day2.csv"))
        if taken := [path for path in (first, second) if path.exists()]:
            raise InputError(f"{taken[0]} exists already; give --save another folder")
        first.parent.mkdir(parents=True, exist_ok=True)
        model = Path(folder, "model")
        rate = write_synthetic_log(first, TRAINING_ROWS, day=1)[1].mean()
        true_logits, labels = write_synthetic_log(second, HELD_OUT_ROWS, day=2)
        job = Job(Log([first]), TrainOptions(label="click"), on_progress=on_progress)
        with precompiling(job.log.threads):
            summary = fit_and_save(job, model, SaveOptions())
            loss = evaluate(model, Log([second]), EvalOptions(), on_progress)["log_loss"]
    constant = np.full(len(labels), np.log(rate / (1 - rate)))
    return summary, HeldOutLosses(_log_loss(constant, labels), loss, _log_loss(true_logits, labels))


def _log_loss(logits: Array, labels: Array) -> float:
    return float(Logistic().value(logits, labels).mean())
