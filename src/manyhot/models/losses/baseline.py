"""What a model keeps of the labels and weights that it has met."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch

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
        outputs: Array = raw * self.scale + self.offset
        return outputs


class Sums(NamedTuple):
    """The number and the weight of some rows, and the sums of the loss's two terms."""

    rows: Any
    weight: Any
    first: Any
    second: Any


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
    sums: tuple[Any, Any] = (0.0, 0.0)
    record: Any = 0.0
    shift: Any = 0.0
    weight_unit: float = 0.0
    negative_rate: float = 1.0

    @abstractmethod
    def _bounded(self, labels: Array, *, first_pass: bool) -> Array:
        """The labels, with any that is absurdly far out pulled in."""

    @abstractmethod
    def _terms(self, labels: Array) -> tuple[Array, Array]:
        """What each row adds to the two `sums`, at weight 1."""

    @abstractmethod
    def _scale_and_offset(self, sums: Sums) -> tuple[Any, Any]: ...

    @abstractmethod
    def _scaled(self, labels: Array, scale: Any, offset: Any) -> tuple[Array, Array | float]:
        """The `labels` and `bases` of the targets."""

    def begin(self, labels: Array) -> None:  # noqa: B027
        """Take note of a new model's first labels, before they are learned."""

    def scale_and_offset(self) -> tuple[Any, Any]:
        """An output is `scale * raw + offset`."""
        return self._shifted(Sums(self.rows, self.weight, *self.sums))

    def tamed(self, batch: Batch, *, first_pass: bool) -> tuple[Array, Array]:
        """Bounded labels, and weights that count rows. In the first pass they move the sums."""
        labels = self._bounded(batch.labels, first_pass=first_pass)
        _, after = self._take_in(labels, batch.weights, first_pass=first_pass)
        return labels, self._relative(batch.weights, after)

    def targets(self, batch: Batch, *, first_pass: bool) -> Targets:
        labels = self._bounded(batch.labels, first_pass=first_pass)
        before, after = self._take_in(labels, batch.weights, first_pass=first_pass)
        scale, offset = self._shifted(before)
        labels, bases = self._scaled(labels, *self._scaling_for_labels(before, after))
        return Targets(labels, self._relative(batch.weights, after), bases, scale, offset)

    def to_saved(self) -> dict[str, Any]:
        saved = {name: np.asarray(getattr(self, name)).tolist() for name in _SAVED}
        return saved | {"sums": np.asarray(self.sums).tolist()}

    def restore(self, saved: Mapping[str, Any]) -> Self:
        for name in _SAVED:
            setattr(self, name, _from_json(saved[name]))
        first, second = map(_from_json, saved["sums"])
        self.sums = first, second
        return self

    def _scaling_for_labels(self, before: Sums, after: Sums) -> tuple[Any, Any]:
        return self._shifted(before)

    def _shifted(self, sums: Sums) -> tuple[Any, Any]:
        scale, offset = self._scale_and_offset(sums)
        return scale, offset + self.shift

    def _take_in(self, labels: Array, weights: Array, *, first_pass: bool) -> tuple[Sums, Sums]:
        """The sums before and after each row."""
        present = Sums(self.rows, self.weight, *self.sums)
        if not first_pass:
            return present, present
        first, second = self._terms(labels)
        running = Sums(
            np.arange(self.rows, self.rows + len(labels) + 1),
            _running(self.weight, weights),
            _running(self.sums[0], first * weights),
            _running(self.sums[1], second * weights),
        )
        self.rows += len(labels)
        self.positives += int(np.count_nonzero(labels > 0))
        self.weight = float(running.weight[-1])
        self.sums = running.first[-1].copy(), running.second[-1].copy()
        return Sums(*(x[:-1] for x in running)), Sums(*(x[1:] for x in running))

    def _relative(self, weights: Array, sums: Sums) -> Array:
        unit = self.weight_unit or sums.weight / sums.rows
        relative: Array = np.minimum(weights / unit, _MAX_RELATIVE_WEIGHT).astype(np.float32)
        return relative


_SAVED = "rows", "positives", "weight", "origin", "record", "shift", "weight_unit", "negative_rate"


def _running(start: Any, terms: Array) -> Array:
    sums = np.empty((len(terms) + 1, *terms.shape[1:]))
    sums[0] = start
    sums[1:] = terms
    return np.cumsum(sums, 0, out=sums)


def _from_json(value: Any) -> Any:
    return np.array(value) if isinstance(value, list) else value
