"""A table's weights, counts and ages as whole arrays, in an order that ignores storage."""

from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import MAX_COUNT
from manyhot.table.base import BaseTable
from manyhot.table.cpu.table import Table

_KEYS = {"ids": np.int64, "fields": np.int32, "counts": np.int64, "steps": np.int64}
NAMES = ("weight", *_KEYS, *(f"waiting_{name}" for name in _KEYS))


def in_order(table: BaseTable, *, admitted: bool) -> Array:
    """Copies of the slots, by field and then ID."""
    slots = np.concatenate(list(table.slots(admitted=admitted)))
    order = np.argsort(slots["id"])
    tags = slots["tag"][order]
    # NumPy sorts narrow integers in linear time.
    narrow = tags.astype(np.min_scalar_type(tags.max(initial=0)))
    return slots.take(order[np.argsort(narrow, kind="stable")])


def snapshot(table: BaseTable) -> dict[str, Array]:
    arrays = {}
    for prefix, admitted in (("", True), ("waiting_", False)):
        slots = in_order(table, admitted=admitted)
        keys = slots["id"], slots["tag"] - 1, slots["count"], slots["step"]
        for (name, dtype), values in zip(_KEYS.items(), keys, strict=True):
            arrays[prefix + name] = values.astype(dtype)
        if admitted:
            arrays["weight"] = table.read(slots, "weight")
    return arrays


def restore(table: Table, arrays: Mapping[str, Array], fields: int) -> None:
    """Fill an empty table with a snapshot, or raise ValueError."""
    parts = []
    for prefix, widths in (("", {"weight": table.columns["weight"].stop}), ("waiting_", {})):
        keys = {prefix + name: dtype for name, dtype in _KEYS.items()}
        check_arrays({name: arrays[name] for name in (*keys, *widths)}, keys, widths)
        for name, most in (("fields", fields - 1), ("counts", MAX_COUNT), ("steps", table.step)):
            values = arrays[prefix + name]
            if len(values) and not 0 <= values.min() <= values.max() <= most:
                raise ValueError(f"{prefix}{name} must lie between 0 and {most}")
        part = {name.removesuffix("s"): arrays[prefix + name] for name in _KEYS}
        parts.append(part | {name: arrays[name] for name in widths})
    table.reserve(len(arrays["ids"]), len(arrays["waiting_ids"]))
    for part in parts:
        table.restore(part)


def check_arrays(
    arrays: Mapping[str, Array], vectors: Mapping[str, type], widths: Mapping[str, int]
) -> None:
    """Raise unless `arrays` are these vectors and float matrices, all of one length."""
    if arrays.keys() != {*vectors, *widths}:
        raise ValueError(f"expected the arrays {[*vectors, *widths]}, not {list(arrays)}")
    length = arrays[next(iter(vectors))].size
    for name, array in arrays.items():
        shape = (length,) if name in vectors else (length, widths[name])
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, not {shape}")
        if not np.issubdtype(array.dtype, vectors.get(name, np.floating)):
            raise ValueError(f"{name} cannot be of type {array.dtype}")
