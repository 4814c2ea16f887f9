"""What every loss has."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.features.labels import LabelReader
from manyhot.data.features.schema import Classes
from manyhot.errors import InputError
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.losses.baseline import Baseline

# Sums of such labels still fit in float32.
_MAX_SCALED_LABEL = 1e18
_UNITS = "label_origin", "label_unit", "output_origin", "output_unit"


@dataclass(frozen=True)
class Units:
    """How a linear model brings labels and outputs near 1. Each array has an entry per output.

    It learns `(label - label_origin) / label_unit`, and an output is
    `output_origin + output_unit * raw`.
    """

    label_origin: Array
    label_unit: Array
    output_origin: Array
    output_unit: Array

    @staticmethod
    def plain(outputs: int) -> "Units":
        return Units(np.zeros(1), np.ones(1), np.zeros(outputs), np.ones(outputs))

    def labels(self, labels: Array) -> Array:
        scaled: Array = (labels - self.label_origin) / self.label_unit
        return scaled.clip(-_MAX_SCALED_LABEL, _MAX_SCALED_LABEL, out=scaled)

    def outputs(self, raw: Array) -> Array:
        outputs: Array = self.output_origin + self.output_unit * raw
        return outputs

    def to_saved(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in _UNITS}

    @staticmethod
    def from_saved(saved: Mapping[str, Array]) -> "Units":
        return Units(*(np.array(saved[name]) for name in _UNITS))


class Loss(ABC):
    """How a model's output is held against a label, and all that follows from the choice.

    An output is what a model adds up, such as a logit. The `link` makes a prediction of it.

    Attributes:
        title: the mean of `value`, in words.
        heading: the name of the column that `predict` writes.
        has_classes: whether labels are classes, which have an AUC and can be thinned.
        metric_titles: the metrics that `eval` gives, in order.
        headline_metrics: those that the summary of a training gives.
        terms: the names of what `row_terms` returns.
        row_derivatives: an `inline` function of one row's outputs and labels, which writes the
            loss's slope and curvature in each output to the two arrays that follow.
        longest_step: how far the curvature at one output can be trusted.
        has_dispersion: whether the noise is estimated, or follows from the prediction.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    heading: ClassVar[str]
    has_classes: ClassVar[bool]
    metric_titles: ClassVar[Mapping[str, str]]
    headline_metrics: ClassVar[tuple[str, ...]]
    terms: ClassVar[tuple[str, ...]]
    row_derivatives: ClassVar[Callable[..., None]]
    longest_step: ClassVar[float] = 1.0
    has_dispersion: ClassVar[bool] = False

    @abstractmethod
    def value(self, outputs: Array, labels: Array) -> Array:
        """Each row's loss."""

    def derivatives(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        """The slope and the curvature of each row's loss, in the shape of `outputs`."""
        matrices = [
            np.ascontiguousarray(x, np.float64).reshape(len(x), -1) for x in (outputs, labels)
        ]
        slopes, curvatures = np.empty((2, *matrices[0].shape))
        _for_all_rows(self.row_derivatives)(*matrices, slopes, curvatures)
        return slopes.reshape(outputs.shape), curvatures.reshape(outputs.shape)

    def units(self, labels: Array, outputs: int) -> Units:
        """Those that suit a sample of the labels."""
        return Units.plain(outputs)

    @abstractmethod
    def link(self, outputs: Array) -> Array:
        """The predictions."""

    @abstractmethod
    def label_reader(self, classes: Classes | None) -> LabelReader:
        """A new reader, for one log."""

    def find_classes(
        self, blocks: Iterable[Cells], column: str, positive: str | None
    ) -> Classes | None:
        """A new model's classes, from as few of its log's `blocks` as will do."""
        if positive is not None:
            raise InputError(f"--positive names a class, but --loss {self.name} predicts a number")
        return None

    @abstractmethod
    def baseline(self) -> Baseline:
        """A new running mean of the labels."""

    @abstractmethod
    def row_terms(self, outputs: Array, labels: Array) -> tuple[Array, ...]:
        """What each row adds to the means that the metrics come from. The first is its loss."""

    @abstractmethod
    def metrics(self, means: Mapping[str, Array]) -> dict[str, Array]:
        """All but the AUC, from the weighted means of the `terms`. NaN is undefined."""


@functools.cache
def _for_all_rows(row_derivatives: Callable[..., None]) -> Callable[..., None]:
    @kernel
    def derivatives(outputs: Array, labels: Array, slopes: Array, curvatures: Array) -> None:
        for row in range(len(outputs)):
            row_derivatives(outputs[row], labels[row], slopes[row], curvatures[row])

    return derivatives
