"""A table's weights, counts and ages as the arrays of a `state_dict`, in the order of the IDs."""

from collections.abc import Collection, Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import GIVEN, MAX_COUNT, MAX_SEEN
from manyhot.table.base import KEYS, BaseTable, keys_of
from manyhot.table.cpu.table import Table

_KEY_TYPES = {"id": np.int64, "field": np.int32, "count": np.int64, "step": np.int64}


def _name(key: str, admitted: bool) -> str:
    """What a snapshot calls one of a part's `KEYS`."""
    return f"{key}s" if admitted else f"waiting_{key}s"


SNAPSHOT_NAMES = (
    "weight",
    "given",
    *(_name(key, admitted) for admitted in (True, False) for key in KEYS),
)


def slots_in_order(
    table: BaseTable, *, admitted: bool, since: int = 0, field: int | None = None
) -> Array:
    """Copies of these `slots` of the table, by field and then ID."""
    return in_order(np.concatenate(list(table.slots(admitted=admitted, since=since, field=field))))


def in_order(slots: Array) -> Array:
    order = np.argsort(slots["id"])
    tags = slots["tag"][order]
    # NumPy sorts narrow integers in linear time.
    narrow = tags.astype(np.min_scalar_type(tags.max(initial=0)))
    return slots.take(order[np.argsort(narrow, kind="stable")])


def take_snapshot(table: BaseTable) -> dict[str, Array]:
    with_rows = slots_in_order(table, admitted=True)
    return snapshot_of(table, with_rows, slots_in_order(table, admitted=False))


def snapshot_of(table: BaseTable, with_rows: Array, waiting: Array) -> dict[str, Array]:
    """A snapshot of these slots alone."""
    arrays = {}
    for admitted, slots in ((True, with_rows), (False, waiting)):
        for key, values in keys_of(slots).items():
            arrays[_name(key, admitted)] = values.astype(_KEY_TYPES[key], copy=False)
        if admitted:
            arrays["weight"] = table.read(slots, "weight")
            arrays["given"] = arrays["counts"] >= GIVEN
            arrays["counts"] &= MAX_SEEN
    return arrays


def restore_snapshot(table: Table, arrays: Mapping[str, Array], fields: Array) -> None:
    """Fill an empty table that has these `fields` with a snapshot, or raise ValueError."""
    limits = {"count": MAX_COUNT, "step": table.step}
    parts = []
    for admitted in (True, False):
        vectors = {_name(key, admitted): dtype for key, dtype in _KEY_TYPES.items()}
        widths = {"weight": table.widths["weight"]} if admitted else {}
        check_arrays(arrays, vectors, widths)
        keys = {key: arrays[_name(key, admitted)] for key in KEYS}
        for key, most in limits.items():
            if len(keys[key]) and not 0 <= keys[key].min() <= keys[key].max() <= most:
                raise ValueError(f"{_name(key, admitted)} must lie between 0 and {most}")
        if not np.isin(keys["field"], fields).all():
            raise ValueError(f"{_name('field', admitted)} names a field that the table lacks")
        parts.append(keys | {name: arrays[name] for name in widths})
    with_rows, waiting = parts
    check_arrays(arrays, {"ids": np.int64, "given": np.bool_}, {})
    with_rows["count"] = with_rows["count"].clip(max=MAX_SEEN) + arrays["given"] * GIVEN
    table.reserve(len(with_rows["id"]), len(waiting["id"]))
    table.restore(with_rows)
    table.restore(waiting)


def integers_of(arrays: Mapping[str, Array], names: Collection[str]) -> dict[str, int]:
    """The single numbers that stand beside a snapshot."""
    if any(arrays[name].shape or arrays[name].dtype != np.int64 for name in names):
        raise ValueError(f"each of {', '.join(names)} must be one integer")
    return {name: int(arrays[name]) for name in names}


def check_arrays(
    arrays: Mapping[str, Array], vectors: Mapping[str, type], widths: Mapping[str, int]
) -> None:
    """Raise unless `arrays` has these vectors and float matrices, all of one length."""
    names = [*vectors, *widths]
    if lacking := [name for name in names if name not in arrays]:
        raise ValueError(f"the arrays {lacking} are missing")
    length = arrays[names[0]].size
    for name in names:
        array = arrays[name]
        shape = (length,) if name in vectors else (length, widths[name])
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}, not {shape}")
        if not np.issubdtype(array.dtype, vectors.get(name, np.floating)):
            raise ValueError(f"{name} cannot be of type {array.dtype}")
