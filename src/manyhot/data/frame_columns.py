"""Turn the columns of a table in memory into Arrow, without changing a value."""

import datetime
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from manyhot.data.features.rules import Rule
from manyhot.data.selection import Selection
from manyhot.data.spelling.arrow import form_of, spelled_singly
from manyhot.data.spelling.python import (
    cell_text,
    holds_many,
    named_values,
    nested_value,
    raw_cell_text,
    record_keys,
)
from manyhot.errors import InputError

_PROBED_ROWS = 1_000
_REFUSALS = pa.ArrowException, OverflowError, TypeError, ValueError
# Arrow gives these types only to values that it leaves as they are.
_SAFE_TYPES = (
    pa.types.is_null,
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_string,
    pa.types.is_binary,
)


def _are_mappings(rows: Sequence[Any]) -> bool:
    return all(issubclass(kind, Mapping) for kind in set(map(type, rows)))


def columns_of(table: Any) -> tuple[list[str] | None, list[Any]]:
    """The names, if there are any, and the columns."""
    if isinstance(table, Mapping) or hasattr(table, "iloc"):
        if getattr(table, "ndim", 2) != 2:
            raise InputError("X must be a table, with rows and columns. Reshape your data")
        pairs = [*table.items()]
        if any(isinstance(x, str) or not hasattr(x, "__len__") for _, x in pairs):
            raise InputError("X is a dict of single values; put one row in a list, as [row]")
        return [str(name) for name, _ in pairs], [column for _, column in pairs]
    if hasattr(table, "get_columns"):
        return list(table.columns), table.get_columns()
    if hasattr(table, "__arrow_c_stream__"):
        table = pa.table(table)
        places = range(table.num_columns)
        return table.column_names, [_ArrowColumn(table, place) for place in places]
    if isinstance(table, Sequence) and len(table) and _are_mappings(table):
        keys = dict.fromkeys(itertools.chain.from_iterable(table))
        return [*map(str, keys)], [[row.get(key) for row in table] for key in keys]
    if names := getattr(getattr(table, "dtype", None), "names", None):
        return list(names), [table[name] for name in names]
    # As objects, since NumPy would make floats of large IDs beside a decimal.
    is_array = hasattr(table, "dtype") or hasattr(table, "__array__")
    matrix = np.asarray(table, None if is_array else object)
    if matrix.ndim != 2:
        raise InputError(
            f"X must be a table, with rows and columns, not of shape {matrix.shape}. "
            "Reshape your data"
        )
    if not matrix.shape[1]:
        raise InputError(
            f"X has 0 feature(s) (shape={matrix.shape}) while a minimum of 1 is required."
        )
    return None, [*(table if np.ma.isMaskedArray(table) else matrix).T]


class _ArrowColumn:
    """A column with its field, whose metadata may name its type."""

    def __init__(self, table: Any, place: int) -> None:
        self.values = table.column(place)
        self.metadata = table.schema.field(place).metadata

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, *_: Any, **__: Any) -> Any:
        return np.asarray(self.values)


def arrow_fields(name: str, column: Any, selection: Selection) -> Iterator[tuple[Any, Any]]:
    """A column's field and array. A column of records gives one for each of their keys."""
    if isinstance(column, _ArrowColumn):
        yield pa.field(name, column.values.type, metadata=column.metadata), column.values
        return
    if hasattr(column, "to_arrow"):
        column = _from_polars(column)
    if not _holds_objects(column):
        array = _typed(column)
    elif Rule.CSV_SPELLING not in selection.rules_of(name):
        array = _spelled_raw(column)
    elif (keys := _record_keys(name, column, selection)) is None:
        array = _from_objects(column)
    else:
        for key in keys:
            values = [nested_value(row, key) for row in column]
            yield from arrow_fields(f"{name}.{key}", values, selection)
        return
    yield pa.field(name, array.type), array


def _from_polars(series: Any) -> Any:
    # Arrow would be given the addresses of objects, and has no integers of 128 bits.
    if any(word in str(series.dtype) for word in ("Object", "Int128")):
        return series.to_list()
    return pa.chunked_array(series)


def _holds_objects(column: Any) -> bool:
    is_arrow = isinstance(column, pa.Array | pa.ChunkedArray)
    return not is_arrow and getattr(column, "dtype", object) == np.dtype(object)


def _typed(column: Any) -> Any:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if (categories := getattr(column.dtype, "categories", None)) is not None:
        codes = np.asarray(getattr(column, "cat", column).codes)
        values = _from_objects(categories) if _holds_objects(categories) else _typed(categories)
        indices = pa.array(codes, mask=codes < 0)
        return pa.DictionaryArray.from_arrays(indices, _whole(values), safe=False)
    try:
        return pa.array(column, from_pandas=True)
    except _REFUSALS:
        return _from_objects(list(column))


def _whole(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _from_objects(values: Any) -> Any:
    """Arrow is quick, but makes 1 of True beside 2.5, and drops the clock beside a date."""
    try:
        array = pa.array(values, from_pandas=True)
    except _REFUSALS:
        array = None
    if array is not None and _is_faithful(array, values):
        return array
    filled = [value for value in values if not _is_missing(value)]
    if filled and all(holds_many(value) for value in filled):
        maps = [named_values(value) is not None for value in filled if len(value)]
        if maps and all(maps):
            return _maps(values)
    if any(holds_many(value) and named_values(value) is None for value in filled):
        cells = spelled_singly(values)
        return pa.ListArray.from_arrays(np.arange(len(cells) + 1, dtype=np.int32), cells)
    return spelled_singly(values)


def _is_faithful(array: Any, values: Any) -> bool:
    kind = array.type.value_type if pa.types.is_list(array.type) else array.type
    if any(is_safe(kind) for is_safe in _SAFE_TYPES):
        return True
    if kind != array.type:
        return bool(pa.types.is_floating(kind))
    if pa.types.is_floating(kind):
        return {bool, np.bool_}.isdisjoint(map(type, values))
    if form_of(kind) or pa.types.is_decimal(kind) or pa.types.is_interval(kind):
        return False
    if pa.types.is_date(kind):
        return not any(issubclass(own, datetime.datetime) for own in {*map(type, values)})
    present = list(itertools.compress(values, np.asarray(array.is_valid())))
    # Arrow keeps neither the zone of a clock nor the nanoseconds of pandas' objects.
    if pa.types.is_time(kind) or any(getattr(value, "nanosecond", 0) for value in present):
        return False
    return len({(type(value), getattr(value, "tzinfo", None)) for value in present}) == 1


def _is_missing(value: Any) -> bool:
    return value is None or (not holds_many(value) and not cell_text(value))


def _maps(values: Any) -> Any:
    maps = [list(named_values(value) or ()) for value in values]
    offsets = np.cumsum([0, *map(len, maps)], dtype=np.int32)
    names = spelled_singly(name for entries in maps for name, _ in entries)
    amounts = spelled_singly(amount for entries in maps for _, amount in entries)
    return pa.MapArray.from_arrays(offsets, names, amounts)


def _spelled_raw(values: Any) -> Any:
    try:
        array = pa.array(values, from_pandas=True)
        if form_of(array.type) != "weighted":
            return array
    except _REFUSALS:
        pass
    return pa.array([raw_cell_text(x).encode(errors="surrogateescape") for x in values])


def _record_keys(name: str, values: Any, selection: Selection) -> list[str] | None:
    """The keys of a column of dicts that are records, as opposed to maps of names to numbers."""
    if selection.layout is not None:
        return selection.keys_below(name) or None
    first = next((value for value in values if not _is_missing(value)), None)
    if not isinstance(first, Mapping) or selection.is_whole(name):
        return None
    return record_keys([row for row in values if isinstance(row, Mapping)][:_PROBED_ROWS])
