"""Examples as the learners take them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array


@dataclass(frozen=True)
class Batch:
    """Example e has the features from `offsets[e]` up to `offsets[e + 1]`; `offsets[0]` is 0."""

    offsets: Array  # int64
    fields: Array  # int32
    ids: Array  # int64
    values: Array  # float32
    labels: (
        Array  # float32, or float64 for regression; zeros where the input is read without labels
    )
    weights: Array  # float64

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def examples(self) -> Array:
        """The example that each feature belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def slice(self, start: int, stop: int) -> "Batch":
        offsets = self.offsets[start : stop + 1]
        features = slice(offsets[0], offsets[-1])
        return self._select(offsets - offsets[0], features, slice(start, stop))

    def take(self, examples: Array) -> "Batch":
        lengths = self.offsets[examples + 1] - self.offsets[examples]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        features = np.repeat(self.offsets[examples] - offsets[:-1], lengths) + np.arange(
            offsets[-1]
        )
        return self._select(offsets, features, examples)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        lengths = np.concatenate([[0], *(np.diff(batch.offsets) for batch in batches)])
        names = ("fields", "ids", "values", "labels", "weights")
        rest = (np.concatenate([getattr(batch, name) for batch in batches]) for name in names)
        return Batch(np.cumsum(lengths), *rest)

    def _select(self, offsets: Array, features: "_Index", examples: "_Index") -> "Batch":
        per_feature = self.fields[features], self.ids[features], self.values[features]
        return Batch(offsets, *per_feature, self.labels[examples], self.weights[examples])


_Index = slice | Array
