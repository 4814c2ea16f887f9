"""What every loss has."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from manyhot.arrays import Array
from manyhot.data.features.label_columns import LabelColumn
from manyhot.data.features.labels import LabelReader
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.models.losses.baseline import Baseline

# Sums of such labels still fit in float32.
_MAX_SCALED_LABEL = 1e18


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
        return dict(vars(self))

    @staticmethod
    def from_saved(saved: Mapping[str, Array]) -> "Units":
        return Units(*(np.array(saved[field.name]) for field in fields(Units)))


class Loss(ABC):
    """How a model's output is held against a label, and all that follows from the choice.

    An output is what a model adds up, such as a logit. The `link` makes a prediction of it.
    Where a model has several, they are the last axis of its outputs.

    Attributes:
        names: those of the outputs, or none if there is one.
        title: the mean of `value`, in words.
        heading: the name of the column that `predict` writes.
        has_classes: whether labels are classes, and predictions their probabilities.
        has_coupled_outputs: whether all outputs answer to one label, or each to its own.
        metric_titles: the metrics that `eval` gives, in order.
        headline_metrics: those that the summary of a training gives.
        terms: the names of what `row_terms` returns.
        row_derivatives: an `inline` function of one row's outputs and labels, which writes the
            loss's gradient and curvature in each output to the two arrays that follow.
        longest_step: how far the curvature at one output can be trusted.
        has_dispersion: whether the noise is estimated, or follows from the prediction.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    heading: ClassVar[str]
    has_classes: ClassVar[bool]
    has_coupled_outputs: ClassVar[bool] = False
    metric_titles: ClassVar[Mapping[str, str]]
    headline_metrics: ClassVar[tuple[str, ...]]
    terms: ClassVar[tuple[str, ...]]
    row_derivatives: ClassVar[Callable[..., None]]
    longest_step: ClassVar[float] = 1.0
    has_dispersion: ClassVar[bool] = False

    def __init__(self, names: tuple[str, ...] = ()) -> None:
        self.names = names
        self.shape = (len(names),) if names else ()
        self.output_count = len(names) or 1
        self.has_several_labels = bool(names) and not self.has_coupled_outputs
        # Only one logit against one label has an AUC, and can be thinned.
        self.is_binary = self.has_classes and not names and not self.has_coupled_outputs
        self.of_one_label = type(self)() if self.has_several_labels else self

    def output_names(self, schema: Schema) -> tuple[str, ...]:
        return schema.labels if len(schema.labels) > 1 else ()

    def for_each_output(self, heading: str) -> list[str]:
        """The names of the columns that `predict` writes for one kind of figure."""
        return [f"{heading}_{name}" for name in self.names] or [heading]

    def shaped(self, matrix: Array) -> Array:
        """Outputs, from a matrix that has a column for each."""
        return matrix.reshape(len(matrix), *self.shape)

    def value(self, outputs: Array, labels: Array) -> Array:
        """Each row's loss. With several labels, it is the mean over those that the row has."""
        losses = self._values(outputs, labels)
        if self.has_several_labels:
            losses = np.nansum(losses, 1) / np.count_nonzero(~np.isnan(labels), axis=1)
        return losses

    def by_label(
        self, outputs: Array, labels: Array, weights: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """The same three for each label, as `of_one_label` takes them. An empty one weighs 0."""
        if not self.has_several_labels:
            yield outputs, labels, weights
            return
        for own_outputs, own_labels in zip(outputs.T, labels.T, strict=True):
            is_known = ~np.isnan(own_labels)
            yield own_outputs.copy(), np.where(is_known, own_labels, 0), weights * is_known

    @abstractmethod
    def _values(self, outputs: Array, labels: Array) -> Array:
        """The loss for each label."""

    def derivatives(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        """The gradient and the curvature of each row's loss, in the shape of `outputs`."""
        matrices = [
            np.ascontiguousarray(x, np.float64).reshape(len(x), math.prod(x.shape[1:]))
            for x in (outputs, labels)
        ]
        gradients, curvatures = np.empty((2, *matrices[0].shape))
        _for_all_rows(self.row_derivatives)(*matrices, gradients, curvatures)
        return gradients.reshape(outputs.shape), curvatures.reshape(outputs.shape)

    def units(self, labels: Array) -> Units:
        """Those that suit a sample of the labels."""
        return Units.plain(self.output_count)

    @abstractmethod
    def link(self, outputs: Array) -> Array:
        """The predictions."""

    @abstractmethod
    def unlink(self, predictions: Array) -> Array:
        """Finite outputs that give nearly these predictions."""

    def label_reader(self, schema: Schema) -> LabelReader:
        """A new reader, for one log."""
        new_column = functools.partial(self._label_column, schema)
        return LabelReader(schema, new_column, within_trials=self.has_classes)

    @abstractmethod
    def _label_column(self, schema: Schema) -> LabelColumn: ...

    def with_classes(self, schema: Schema, log: Log, positives: Sequence[str]) -> Schema:
        """A new model's schema, with the classes that its log has."""
        if positives:
            raise InputError(f"--positive names a class, but --loss {self.name} predicts a number")
        return schema

    @abstractmethod
    def baseline(self) -> Baseline:
        """A new running mean of the labels."""

    @abstractmethod
    def row_terms(self, outputs: Array, labels: Array) -> tuple[Array, ...]:
        """What each row adds to the means that the metrics come from. The first is its loss."""

    @abstractmethod
    def metrics(self, means: Mapping[str, Array]) -> dict[str, Array]:
        """All but the AUC, from the weighted means of the `terms`. NaN is undefined."""


@inline
def write_derivatives(
    gradient: float, curvature: float, k: int, gradients: Array, curvatures: Array
) -> None:
    """An empty label makes the gradient NaN, and its output then learns nothing."""
    is_known = not math.isnan(gradient)
    gradients[k] = gradient if is_known else 0.0
    curvatures[k] = curvature if is_known else 0.0


@functools.cache
def _for_all_rows(row_derivatives: Callable[..., None]) -> Callable[..., None]:
    @kernel
    def derivatives(outputs: Array, labels: Array, gradients: Array, curvatures: Array) -> None:
        for row in range(len(outputs)):
            row_derivatives(outputs[row], labels[row], gradients[row], curvatures[row])

    return derivatives
