"""Arrow's lists, to and from components. Fixed-size lists hold the regular axes."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor


def split_arrow(array: Any) -> tuple[Tensor, Tensor, list[int]]:
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if not isinstance(array, pa.Array) or not _is_list(array.type):
        raise TypeError("expected an Arrow array of lists")
    shape = [len(array)]
    while pa.types.is_fixed_size_list(array.type) and _is_list(array.type.value_type):
        shape.append(array.type.list_size)
        array = _without_nulls(array).flatten()
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    values = array.flatten()
    sizes = [len(values)]
    while pa.types.is_fixed_size_list(values.type):
        sizes.append(values.type.list_size)
        values = _without_nulls(values).flatten()
    # Arrow finds no type for the values of lists that are all empty.
    values = values.cast(pa.int64()) if pa.types.is_null(values.type) else values
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not any(is_kind(values.type) for is_kind in kinds):
        raise TypeError(f"the lists must hold numbers, not {values.type}")
    flat = _without_nulls(values).to_numpy(zero_copy_only=False, writable=True)
    return torch.from_numpy(flat).reshape(sizes), torch.from_numpy(offsets), shape


def join_arrow(values: Tensor, offsets: Tensor, shape: tuple[int, ...]) -> Any:
    # Arrow's arrays are immutable, so they get copies.
    flat, pointers = (x.numpy(force=True).flatten() for x in (values, offsets))
    lists = pa.LargeListArray if offsets.dtype == torch.int64 else pa.ListArray
    return _nest(lists.from_arrays(pointers, _nest(pa.array(flat), values.shape)), shape)


def _nest(array: Any, shape: tuple[int, ...]) -> Any:
    for axis in range(len(shape) - 1, 0, -1):
        kind = pa.list_(array.type, shape[axis])
        array = pa.Array.from_buffers(kind, math.prod(shape[:axis]), [None], children=[array])
    return array


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _without_nulls(array: Any) -> Any:
    if array.null_count:
        raise ValueError("only a whole row may be null; fill or drop the nulls in the values")
    return array
