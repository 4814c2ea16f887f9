"""What every loss has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.features.labels import LabelReader
from manyhot.data.features.schema import Classes
from manyhot.errors import InputError
from manyhot.models.losses.baseline import Baseline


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
    """

    name: ClassVar[str]
    title: ClassVar[str]
    heading: ClassVar[str]
    has_classes: ClassVar[bool]
    metric_titles: ClassVar[Mapping[str, str]]
    headline_metrics: ClassVar[tuple[str, ...]]
    terms: ClassVar[tuple[str, ...]]

    @abstractmethod
    def value(self, outputs: Array, labels: Array) -> Array:
        """Each row's loss."""

    @abstractmethod
    def derivatives(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        """The gradient and the curvature of each row's loss, by its output."""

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
