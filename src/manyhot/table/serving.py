"""A read-only table of weights, in three flat arrays that can be mapped from a file."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.kernels.cpu import serving


class ServingTable:
    """It costs 16 bytes per ID beside the row. Threads may share it."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        # Read-only either way, so that built and mapped tables use the same compiled kernels.
        self.starts, self.keys, self.rows = (
            np.lib.stride_tricks.as_strided(arrays[name], writeable=False)
            for name in ("starts", "keys", "weight")
        )
        shapes = self.starts.shape, self.keys.shape, self.rows.ndim
        if shapes != ((len(self) + 2,), (len(self), 3), 2):
            raise ValueError("the arrays of a serving table do not fit together")

    @staticmethod
    def build(
        parts: Iterable[Mapping[str, Array]], width: int, dtype: DTypeLike = np.float32
    ) -> "ServingTable":
        """Each part has a `field`, an `id` and a row of `weight` for its IDs."""
        held = [
            (part["field"], part["id"], part["weight"].astype(dtype, copy=False)) for part in parts
        ]
        size = sum(len(ids) for _, ids, _ in held)
        starts = np.zeros(size + 2, np.int32)
        for fields, ids, _ in held:
            serving.count_buckets(fields, ids, starts)
        np.cumsum(starts, out=starts)
        keys, weights = np.empty((size, 3), np.int32), np.empty((size, width), dtype)
        while held:
            fields, ids, weight = held.pop()
            rows = np.empty(len(ids), np.int64)
            serving.place_keys(fields, ids, starts, keys, rows)
            weights[rows] = weight
        return ServingTable({"starts": starts, "keys": keys, "weight": weights})

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def fields(self) -> Array:
        return self.keys[:, 2]

    def arrays(self) -> dict[str, Array]:
        return {"starts": self.starts, "keys": self.keys, "weight": self.rows}

    def find(self, fields: Array, ids: Array) -> Array:
        """Row numbers, with -1 for an unknown ID."""
        rows = np.empty(len(ids), np.int64)
        serving.find_keys(self.starts, self.keys, fields, ids, rows)
        return rows
