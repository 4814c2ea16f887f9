"""A read-only table of weights, in three flat arrays that can be mapped from a file."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.kernels.cpu import serving

_MAX_INT8 = 127
_SCALE_BYTES = 2
_ROWS_AT_ONCE = 1 << 16


class ServingTable:
    """Rows of weights by field and ID, at 16 bytes per ID beside the row. Threads may share it."""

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

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    def arrays(self) -> dict[str, Array]:
        return {"starts": self.starts, "keys": self.keys, "weight": self.rows}

    def in_int8(self) -> "ServingTable":
        """A copy whose rows are signed bytes, followed by the float16 that multiplies them."""
        width = self.rows.shape[1]
        packed = np.empty((len(self), width + _SCALE_BYTES), np.int8)
        for start in range(0, len(self), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            rows = self.rows[some].astype(np.float32)
            scales = (np.abs(rows).max(1, keepdims=True) / _MAX_INT8).astype(np.float16)
            scales = np.maximum(scales, np.finfo(np.float16).smallest_subnormal)
            packed[some, :width] = np.rint(rows / scales).clip(-_MAX_INT8, _MAX_INT8)
            packed[some, width:] = scales.view(np.int8)
        return ServingTable(self.arrays() | {"weight": packed})

    def find(self, fields: Array, ids: Array) -> Array:
        """Row numbers, with -1 for an unknown ID."""
        rows = np.empty(len(ids), np.int64)
        serving.find_keys(self.starts, self.keys, fields, ids, rows)
        return rows


def as_floats(rows: Array) -> Array:
    """The numbers that some rows of a table stand for. `ServingTable.in_int8` packs them."""
    if rows.dtype != np.int8:
        return rows
    scales = rows[:, -_SCALE_BYTES:].view(np.float16).astype(np.float32)
    numbers: Array = rows[:, :-_SCALE_BYTES] * scales
    return numbers
