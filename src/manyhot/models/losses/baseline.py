"""The running mean of the labels, against which a model learns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch


@dataclass(frozen=True)
class Targets:
    """What to learn from a batch, on the scale that the learning rates suit.

    A model's raw output, plus `bases`, is to fit `labels`.
    """

    labels: Array
    weights: Array
    bases: Array
    scale: Array | float
    offset: Array | float

    def slice(self, start: int, stop: int) -> "Targets":
        return Targets(*(x[start:stop] if np.ndim(x) else x for x in vars(self).values()))

    def outputs(self, raw: Array) -> Array:
        outputs: Array = raw * self.scale + self.offset
        return outputs


@dataclass
class Baseline(ABC):
    """A running mean, so that a model need learn only how a row differs from it.

    It needs no look ahead, and does not depend on batching. It also keeps the intercept out of
    the weights of a column that is constant in one day's log and changes the next.

    Attributes:
        origin, sums: whatever the loss keeps its mean in.
        negative_rate: the share of the negatives that the present log holds.
    """

    rows: int = 0
    positives: int = 0
    weight: float = 0.0
    origin: float = 0.0
    sums: tuple[float, float] = (0.0, 0.0)
    negative_rate: float = 1.0

    @abstractmethod
    def scale_and_offset(self) -> tuple[float, float]:
        """An output is `scale * raw + offset`."""

    @abstractmethod
    def take_in(self, batch: Batch) -> Targets:
        """The targets of rows that the model has not met before, which move the mean."""

    @abstractmethod
    def revisit(self, batch: Batch) -> Targets:
        """The targets of rows of a later pass."""

    def targets(self, batch: Batch, *, first_pass: bool) -> Targets:
        return self.take_in(batch) if first_pass else self.revisit(batch)

    def relative_weights(self, batch: Batch) -> Array:
        """The weights of rows that were met before, over the mean weight."""
        return (batch.weights * (self.rows / self.weight)).astype(np.float32)

    def to_saved(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "positives": self.positives,
            "weight": self.weight,
            "origin": self.origin,
            "sums": list(self.sums),
            "negative_rate": self.negative_rate,
        }

    def restore(self, saved: Mapping[str, Any]) -> Self:
        self.rows = saved["rows"]
        self.positives = saved["positives"]
        self.weight = saved["weight"]
        self.origin = saved["origin"]
        self.sums = tuple(saved["sums"])
        self.negative_rate = saved["negative_rate"]
        return self
