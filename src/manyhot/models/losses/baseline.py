"""What a model keeps of the labels and weights that it has met."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.compiler.jit import kernel_holding_gil

_MAX_RELATIVE_WEIGHT = 1e9


@dataclass(frozen=True)
class Targets:
    """What a network is to learn from a batch, on the scale that its rates suit.

    Its raw output, plus `bases`, is to fit `labels`.
    """

    labels: Array
    weights: Array
    bases: Array | float
    scale: Array | float
    offset: Array | float

    def outputs(self, raw: Array) -> Array:
        """Without the rows' own offsets."""
        outputs: Array = raw * self.scale + self.offset
        return outputs


class Sums(NamedTuple):
    """The number and the weight of some rows, and for each output three weighted sums.

    Those are of the rows that have its label, and of the loss's two terms.
    """

    rows: Any
    weight: Any
    known: Any
    first: Any
    second: Any

    @property
    def one_row(self) -> Any:
        """The mean weight."""
        return np.where(self.rows, self.weight, 1) / np.maximum(self.rows, 1)


@dataclass
class Baseline(ABC):
    """Running sums of the labels, so that a network need learn only how a row differs from them.

    They need no look ahead, and do not depend on batching. They also keep the intercept out of
    the weights of a column that is constant in one day's log and changes the next.

    Attributes:
        origin, sums: whatever the loss keeps its mean in.
        record: the farthest that a label has been from `origin`.
        shift: what the latest rows have added to every output.
        weight_unit: the weight that stands for one row, if weights count rows. Else 0.
        negative_rate: the share of the negatives that the present log holds.
    """

    rows: int = 0
    positives: int = 0
    weight: float = 0.0
    origin: Any = 0.0
    sums: tuple[Any, Any, Any] = (0.0, 0.0, 0.0)
    record: Any = 0.0
    shift: Any = 0.0
    weight_unit: float = 0.0
    negative_rate: float = 1.0

    @abstractmethod
    def _terms(self, labels: Array, bases: Array) -> tuple[Array, Array]:
        """What each row adds to the first and the second sum, at weight 1."""

    @abstractmethod
    def _scale_and_offset(self, sums: Sums) -> tuple[Any, Any]: ...

    def _bounded(self, labels: Array, *, first_pass: bool) -> Array:
        """The labels, with any that is absurdly far out pulled in."""
        return labels

    def _scaled(self, labels: Array, bases: Array, before: Sums, after: Sums) -> tuple[Array, Any]:
        """The `labels` and `bases` of the targets."""
        offset = self._shifted(before)[1]
        return labels, offset + (bases[:, None] if self._has_several_outputs(labels) else bases)

    def absorbed(self, batch: Batch) -> Batch:
        """Rows that teach the same, with their offsets worked into the labels if the loss can."""
        return batch

    def begin(self, sample: Batch) -> None:  # noqa: B027
        """Take note of a new model's first rows, before they are learned."""

    def scale_and_offset(self) -> tuple[Any, Any]:
        """An output is `scale * raw + offset`."""
        return self._shifted(Sums(self.rows, self.weight, *self.sums))

    def bounded_targets(self, batch: Batch, *, first_pass: bool) -> tuple[Array, Array, Array]:
        """Bounded labels, weights that count rows, and what each row adds to its outputs.

        In the first pass they move the sums.
        """
        labels, weights, bases, _, _ = self._take_in(batch, first_pass=first_pass)
        return labels, weights, bases

    def targets(self, batch: Batch, *, first_pass: bool) -> Targets:
        labels, weights, bases, before, after = self._take_in(batch, first_pass=first_pass)
        if self._has_several_outputs(labels):
            weights = weights[:, None]
        labels, bases = self._scaled(labels, bases, before, after)
        return Targets(labels, weights, bases, *self._shifted(before))

    def to_saved(self) -> dict[str, Any]:
        saved = {name: np.asarray(getattr(self, name)).tolist() for name in _SAVED}
        return saved | {"sums": [np.asarray(each).tolist() for each in self.sums]}

    def restore(self, saved: Mapping[str, Any]) -> Self:
        for name in _SAVED:
            setattr(self, name, _from_json(saved[name]))
        known, first, second = map(_from_json, saved["sums"])
        self.sums = known, first, second
        return self

    def _has_several_outputs(self, labels: Array) -> bool:
        return labels.ndim > 1 or np.ndim(self.sums[1]) > 0

    def _shifted(self, sums: Sums) -> tuple[Any, Any]:
        scale, offset = self._scale_and_offset(sums)
        return scale, offset + self.shift

    def _take_in(self, batch: Batch, *, first_pass: bool) -> tuple[Array, Array, Array, Sums, Sums]:
        """What `bounded_targets` gives, and the sums before and after each row."""
        batch = self.absorbed(batch)
        labels = self._bounded(batch.labels, first_pass=first_pass)
        bases = np.full(len(batch), -np.log(self.negative_rate))
        if batch.bases is not None:
            bases += batch.bases
        before = after = Sums(self.rows, self.weight, *self.sums)
        if first_pass:
            running = self._add(labels, batch.weights, bases)
            before, after = Sums(*(x[:-1] for x in running)), Sums(*(x[1:] for x in running))
        unit = self.weight_unit or np.ravel(after.weight / after.rows)
        weights = np.minimum(batch.weights / unit, _MAX_RELATIVE_WEIGHT).astype(np.float32)
        return labels, weights, bases, before, after

    def _add(self, labels: Array, weights: Array, bases: Array) -> Sums:
        """Returns the sums before the first row, and after each."""
        first, second = self._terms(labels, bases)
        weights = by_row(weights, first)
        rows = by_row(np.arange(self.rows, self.rows + len(labels) + 1), first)
        weight = known = _running(self.weight, weights)
        if labels.ndim > 1:
            is_known = ~np.isnan(labels)
            known = _running(self.sums[0], weights * is_known)
            first, second = np.where(is_known, first, 0), np.where(is_known, second, 0)
        first = _running(self.sums[1], first * weights)
        second = _running(self.sums[2], second * weights)
        self.rows += len(labels)
        self.positives += int(np.count_nonzero(labels > 0))
        self.weight = weight[-1].item()
        self.sums = known[-1].copy(), first[-1].copy(), second[-1].copy()
        return Sums(rows, weight, known, first, second)


_SAVED = "rows", "positives", "weight", "origin", "record", "shift", "weight_unit", "negative_rate"


def by_row(numbers: Array, like: Array) -> Array:
    """One number for each row, shaped to go with an array that may have a column per output."""
    return numbers if like.ndim == 1 else numbers[:, None]


def _running(start: Any, terms: Array) -> Array:
    sums = np.empty((len(terms) + 1, *terms.shape[1:]))
    sums[0] = start
    sums[1:] = terms
    _accumulate(sums.reshape(len(sums), -1))
    return sums


@kernel_holding_gil
def _accumulate(sums: Array) -> None:
    """`cumsum` down the columns, which NumPy is slow at."""
    for column in range(sums.shape[1]):
        total = sums[0, column]
        for row in range(1, len(sums)):
            total += sums[row, column]
            sums[row, column] = total


def _from_json(value: Any) -> Any:
    return np.array(value) if isinstance(value, list) else value
