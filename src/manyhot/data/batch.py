"""Examples as the learners take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.examples import gather_examples

_OF_ROWS = "labels", "weights", "bases", "is_own", "times"


@dataclass(frozen=True)
class Batch:
    """Example e has the features from `offsets[e]` up to `offsets[e + 1]`; `offsets[0]` is 0."""

    offsets: Array  # int64
    fields: Array  # int32
    ids: Array  # int64
    values: Array  # float32
    # Floats, with a column for each if there are several. Zeros if read without labels.
    labels: Array
    weights: Array  # float64
    bases: Array | None = None  # float64: the offsets, which are added to the rows' outputs
    is_own: Array | None = None  # Among several ranks, another's row has no features here.
    times: Array | None = None  # float64: by the clock, where that is read. NaN is unknown.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def examples(self) -> Array:
        """The example that each feature belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values() if array is not None)

    def slice(self, start: int, stop: int) -> "Batch":
        offsets = self.offsets[start : stop + 1]
        features = slice(offsets[0], offsets[-1])
        fields, ids, values = self.fields[features], self.ids[features], self.values[features]
        return Batch(offsets - offsets[0], fields, ids, values, *self._of_rows(slice(start, stop)))

    def take(self, chosen: Array) -> "Batch":
        offsets = np.zeros(len(chosen) + 1, np.int64)
        np.cumsum(self.offsets[chosen + 1] - self.offsets[chosen], out=offsets[1:])
        fields, ids, values = (np.empty(offsets[-1], kind) for kind in ("i4", "i8", "f4"))
        features = self.fields, self.ids, self.values
        gather_examples(self.offsets, features, chosen, (fields, ids, values))
        return Batch(offsets, fields, ids, values, *self._of_rows(chosen))

    def with_bases(self, outputs: Array) -> Array:
        """What the features add up to, plus the rows' offsets."""
        return outputs if self.bases is None else (outputs.T + self.bases).T

    def _of_rows(self, rows: Any) -> tuple[Array, Array, Array | None, Array | None, Array | None]:
        optional = self.bases, self.is_own, self.times
        bases, is_own, times = (None if x is None else x[rows] for x in optional)
        return self.labels[rows], self.weights[rows], bases, is_own, times

    @staticmethod
    def empty() -> "Batch":
        rest = (np.empty(0, kind) for kind in ("i4", "i8", "f4", "f8", "f8"))
        return Batch(np.zeros(1, np.int64), *rest)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        lengths = np.concatenate([[0], *(np.diff(batch.offsets) for batch in batches)])
        joined = {
            name: np.concatenate([getattr(batch, name) for batch in batches])
            for name, array in vars(batches[0]).items()
            if array is not None and name != "offsets"
        }
        return Batch(np.cumsum(lengths), **joined)

    @staticmethod
    def join_without_features(batches: Sequence["Batch"]) -> "Batch":
        first = batches[0]
        names = (x for x in _OF_ROWS if getattr(first, x) is not None)
        joined = {x: np.concatenate([getattr(batch, x) for batch in batches]) for x in names}
        offsets = np.zeros(len(joined["labels"]) + 1, np.int64)
        return Batch(offsets, *(np.empty(0, kind) for kind in ("i4", "i8", "f4")), **joined)

    def own_rows(self) -> tuple[Array, "Batch"]:
        """Which rows are this rank's, and those rows."""
        if self.is_own is None:
            return np.arange(len(self)), self
        chosen = np.flatnonzero(self.is_own)
        offsets = np.append(0, self.offsets[chosen + 1])
        labels, weights, bases, _, _ = self._of_rows(chosen)
        return chosen, Batch(offsets, self.fields, self.ids, self.values, labels, weights, bases)
