"""Predict with a trained linear model, whose blend folds into one weight per ID."""

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import Checkpoint
from manyhot.data.batch import Batch
from manyhot.kernels.cpu.linear import LANES, fold_lanes, score
from manyhot.table.table import Table


class Scorer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        (dense,) = checkpoint.parts("dense")
        self._bias = float(fold(dense["bias"][:1], dense["blend"])[0] + dense["blend"][LANES])
        self.table = Table({"weight": 1})
        self.table.reserve(checkpoint.state["learner"]["ids"])
        for part in checkpoint.parts("table"):
            if "weight" in part:
                self.table.restore(part | {"weight": fold(part["weight"], dense["blend"])[:, None]})

    def logits(self, batch: Batch) -> Array:
        logits = np.full(len(batch), self._bias)
        rows = self.table.find(batch.fields, batch.ids)
        score(self.table.rows, rows, batch.values, batch.offsets, logits)
        return logits


def fold(lanes: Array, blend: Array) -> Array:
    if lanes.shape[1:] != (LANES,) or blend.shape != (LANES + 1,):
        raise ValueError(f"a linear model has {LANES} lanes, not {lanes.shape[1:]}")
    weights = np.empty(len(lanes), np.float32)
    fold_lanes(np.ascontiguousarray(lanes, np.float32), blend.astype(np.float32), weights)
    return weights
