"""Examples as the learners take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.kernels.examples import gather_examples

# The field of the one feature that stands in for those of another rank's row.
ELSEWHERE = -1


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
        per_feature = self.fields[features], self.ids[features], self.values[features]
        return Batch(offsets - offsets[0], *per_feature, *self._of_rows(slice(start, stop)))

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

    def _of_rows(self, rows: Any) -> tuple[Array, Array, Array | None]:
        bases = None if self.bases is None else self.bases[rows]
        return self.labels[rows], self.weights[rows], bases

    @staticmethod
    def empty() -> "Batch":
        rest = (np.empty(0, kind) for kind in ("i4", "i8", "f4", "f8", "f8"))
        return Batch(np.zeros(1, np.int64), *rest)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        lengths = np.concatenate([[0], *(np.diff(batch.offsets) for batch in batches)])
        names = ["fields", "ids", "values", "labels", "weights"]
        if batches[0].bases is not None:
            names.append("bases")
        rest = (np.concatenate([getattr(batch, name) for batch in batches]) for name in names)
        return Batch(np.cumsum(lengths), *rest)


def own_rows(batch: Batch) -> tuple[Array, Batch]:
    """Which rows of a batch in common are this rank's, and those rows."""
    is_own = np.ones(len(batch), bool)
    is_own[batch.offsets.searchsorted(np.flatnonzero(batch.fields == ELSEWHERE), "right") - 1] = 0
    chosen = np.flatnonzero(is_own)
    return chosen, batch.take(chosen)
