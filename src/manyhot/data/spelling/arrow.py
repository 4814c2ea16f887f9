"""Turn an Arrow column into the text that `python.cell_text` gives each of its values."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyhot.arrays import Array
from manyhot.data.cells import LIST_SEPARATOR
from manyhot.data.spelling import python
from manyhot.data.spelling.python import UUID_BYTES, NoSpellingError

EXTENSION_NAME = b"ARROW:extension:name"
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_HEX_PAIRS = np.array([b"%02x" % byte for byte in range(256)]).view(np.uint16)
_UUID_LENGTH = 36
_UUID_DIGITS = np.setdiff1d(np.arange(_UUID_LENGTH), [8, 13, 18, 23])

Metadata = Mapping[bytes, bytes] | None
# The units of periods that NumPy counts from 1970 too.
_NUMPY_UNITS = {"Y": "Y", "M": "M", "D": "D", "h": "h", "min": "m"}
_NUMPY_UNITS |= {unit: unit for unit in ("s", "ms", "us", "ns")}
_OLDER_NAMES = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}
# Week 0 ends on one of the seven days from Sunday, 28 December 1969.
_WEEK_ENDS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_END_OF_WEEK_0 = np.datetime64("1969-12-28")


def column_text(column: Any, metadata: Metadata = None) -> Any:
    """An array of the type `binary`, in which a null stands for an empty cell.

    `metadata` is that of the column's field. It names an extension type that nothing registered.
    """
    kind = column.type
    if kind == pa.string():
        return column.view(pa.binary())
    if pa.types.is_dictionary(kind):
        if len(column.dictionary) > len(column) and kind.value_type != pa.string_view():
            return column_text(column.dictionary_decode(), metadata)
        return column_text(column.dictionary, metadata).take(column.indices)
    if pa.types.is_run_end_encoded(kind):
        return column_text(pc.run_end_decode(column))
    if isinstance(kind, pa.BaseExtensionType):
        serialized = getattr(kind, "__arrow_ext_serialize__", bytes)()
        return _extension_text(column.storage, kind.extension_name, serialized)
    if metadata and (name := metadata.get(EXTENSION_NAME)):
        serialized = metadata.get(b"ARROW:extension:metadata", b"")
        return _extension_text(column, name.decode(), serialized)
    if form := form_of(kind):
        return _list_text(column) if form == "list" else _map_text(column)
    text = _single_text(column)
    return text.view(pa.binary()) if text.type == pa.string() else text.cast(pa.binary())


def form_of(kind: Any) -> str | None:
    """Whether a type holds a "list" or "weighted" names, as `Cells.forms` has it."""
    kind = stored_type(kind)
    if pa.types.is_map(kind) or pa.types.is_struct(kind):
        return "weighted"
    if not isinstance(kind, _LISTS):
        return None
    entry = kind.value_type
    is_map = pa.types.is_struct(entry) and [field.name for field in entry] == ["key", "value"]
    return "weighted" if is_map else "list"


def is_binary(kind: Any) -> bool:
    return bool(kind in _BINARIES or pa.types.is_fixed_size_binary(kind))


def is_interval(field: Any) -> bool:
    """Where pandas has not registered its type, an interval looks like a struct."""
    return (field.metadata or {}).get(EXTENSION_NAME) == b"pandas.interval"


def stored_type(kind: Any) -> Any:
    """The type of a column's values, however they are encoded. An interval is one value."""
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return stored_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name != "pandas.interval":
        return stored_type(kind.storage_type)
    return kind


def innermost_type(kind: Any) -> Any:
    kind = stored_type(kind)
    return innermost_type(kind.value_type) if form_of(kind) == "list" else kind


def joined_lists(column: Any, texts: Any, separator: str = LIST_SEPARATOR) -> Any:
    """The `texts` of all values of a column of lists, put together row by row."""
    lists = pa.ListArray.from_arrays(_offsets(column), texts.fill_null(b""))
    return pc.binary_join(lists, separator.encode())


def float_text(column: Any, exact_below: float = python.EXACT_FLOATS) -> Any:
    """Whole numbers are written as integers, where Arrow would turn to exponents."""
    numbers = column.to_numpy(zero_copy_only=False)
    whole = (np.floor(numbers) == numbers) & (np.abs(numbers, dtype=np.float64) < exact_below)
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole)
    others = pa.array(numbers, mask=whole | np.isnan(numbers))
    return pc.coalesce(integers.cast(pa.string()), others.cast(pa.string()))


def spelled_singly(values: Any) -> Any:
    """The column of any Python values. Its type is `string`, though it may hold any bytes."""
    texts = [python.cell_text(value).encode(errors="surrogateescape") for value in values]
    return pa.array(texts, pa.binary()).view(pa.string())


def _single_text(column: Any) -> Any:
    kind = column.type
    if is_binary(kind):
        return _bytes_text(column.cast(pa.binary()))
    if pa.types.is_floating(kind):
        return float_text(column.cast(pa.float64()) if kind == pa.float16() else column)
    if pa.types.is_duration(kind):
        return float_text(pa.array(python.seconds_of(column.to_numpy(zero_copy_only=False))))
    if pa.types.is_timestamp(kind):
        return _timestamp_text(column)
    if pa.types.is_time(kind):
        return _without_idle_zeros(column.cast(pa.time64("ns")).cast(pa.string()))
    if pa.types.is_union(kind):
        return spelled_singly(column.to_pylist())
    return column.cast(pa.string())


def _timestamp_text(column: Any) -> Any:
    zone = column.type.tz
    try:
        text = column.cast(pa.timestamp("s", zone)).cast(pa.string())
    except pa.ArrowInvalid:
        unit = "ns" if column.type.unit == "ns" else "us"
        text = _without_idle_zeros(column.cast(pa.timestamp(unit, zone)).cast(pa.string()))
    if zone == "UTC":
        return pc.binary_replace_slice(text, -1, np.iinfo(np.int32).max, "+00:00")
    return pc.binary_replace_slice(text, -2, -2, ":") if zone else text


def _without_idle_zeros(text: Any) -> Any:
    return pc.replace_substring_regex(text, python.IDLE_ZEROS, r"\1\2")


def _extension_text(storage: Any, name: str, serialized: bytes) -> Any:
    if name == "arrow.uuid":
        content = _sixteen_bytes(storage.cast(pa.binary()).fill_null(bytes(UUID_BYTES)))
        return pc.if_else(storage.is_valid(), _uuid_text(content), None)
    if name == "arrow.bool8":
        return column_text(storage.cast(pa.bool_()))
    if name == "pandas.period":
        distinct = storage.dictionary_encode()
        texts = period_texts(distinct.dictionary.to_numpy(), json.loads(serialized)["freq"])
        return pa.array(texts, pa.binary()).take(distinct.indices)
    if name == "pandas.interval":
        closed = json.loads(serialized)["closed"]
        intervals = (
            ends and python.interval_text(ends["left"], ends["right"], closed)
            for ends in storage.to_pylist()
        )
        return column_text(spelled_singly(intervals))
    return column_text(storage)


def _bytes_text(column: Any) -> Any:
    is_sixteen = pc.equal(pc.binary_length(column), UUID_BYTES).fill_null(False)
    if not is_sixteen.true_count:
        return column
    candidates = column.filter(is_sixteen)
    content = _sixteen_bytes(candidates)
    # Most UUIDs have a control character, or a byte that in UTF-8 never follows ASCII.
    is_stray = (content[:, 1:] >> 6 == 2) & (content[:, :-1] < 0x80)
    is_uuid = (content < ord(" ")).any(1) | is_stray.any(1)
    is_unclear = ~is_uuid & (content >= 0x80).any(1)
    texts = pc.if_else(is_uuid, _uuid_text(content), candidates)
    unclear = column_text(spelled_singly(candidates.filter(is_unclear).to_pylist()))
    texts = pc.replace_with_mask(texts, pa.array(is_unclear), unclear)
    return pc.replace_with_mask(column, is_sixteen, texts)


def _sixteen_bytes(column: Any) -> Array:
    fixed = column.cast(pa.binary(UUID_BYTES))
    size, start = UUID_BYTES * len(fixed), UUID_BYTES * fixed.offset
    return np.frombuffer(fixed.buffers()[1] or b"", np.uint8, size, start).reshape(-1, UUID_BYTES)


def _uuid_text(content: Array) -> Any:
    text = np.full((len(content), _UUID_LENGTH), ord("-"), np.uint8)
    text[:, _UUID_DIGITS] = _HEX_PAIRS[content].view(np.uint8)
    fixed = pa.Array.from_buffers(pa.binary(_UUID_LENGTH), len(text), [None, pa.py_buffer(text)])
    return fixed.cast(pa.binary())


def _list_text(column: Any) -> Any:
    if form_of(column.type.value_type) == "weighted":
        raise NoSpellingError("a list of records, which cannot be read")
    return joined_lists(column, column_text(column.flatten(), column.type.value_field.metadata))


def _map_text(column: Any) -> Any:
    """Its entries as `name:value` tokens, without those that have no value."""
    if pa.types.is_struct(column.type):
        return column_text(spelled_singly(column.to_pylist()))
    if pa.types.is_map(column.type):
        entry = pa.struct([column.type.key_field, column.type.item_field])
        column = column.view(pa.list_(pa.field("entries", entry, nullable=False)))
    names, amounts = (_token_names(part) for part in column.flatten().flatten())
    kept = pc.binary_length(amounts).fill_null(0).to_numpy() > 0
    tokens = pc.binary_join_element_wise(names.fill_null(b""), amounts, b":").filter(kept)
    offsets = np.concatenate([[0], np.cumsum(kept)])[_offsets(column)].astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, tokens), b" ")


def _token_names(column: Any) -> Any:
    text = column_text(column)
    if not pc.any(pc.match_substring_regex(text, python.TOKEN_MARKS)).as_py():
        return text
    distinct = text.dictionary_encode()
    texts = (own.decode(errors="surrogateescape") for own in distinct.dictionary.to_pylist())
    return column_text(spelled_singly(map(python.token_name, texts))).take(distinct.indices)


def _offsets(lists: Any) -> Any:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def period_texts(ordinals: Array, frequency: str) -> list[str]:
    """The text that `str` gives each of pandas' periods, from the ordinals that Arrow holds."""
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    unit = _OLDER_NAMES.get(unit, unit)
    if unit == "Q":
        return [f"{1970 + quarter // 4}Q{quarter % 4 + 1}" for quarter in ordinals.tolist()]
    if unit == "W":
        ends = _END_OF_WEEK_0 + (7 * ordinals + _WEEK_ENDS.index(anchor or "SUN"))
        return [f"{end - 6}/{end}" for end in ends]
    if unit not in _NUMPY_UNITS:
        raise NoSpellingError(f"periods of the frequency {frequency}, which cannot be read")
    moments = ordinals.astype(f"M8[{_NUMPY_UNITS[unit]}]")
    texts = np.datetime_as_string(moments, "m" if unit == "h" else None)
    return [text.replace("T", " ") for text in texts.tolist()]


def raw_column_text(column: Any) -> Any:
    """The cells of a column without `Rule.CSV_SPELLING`: mostly Arrow's own text."""
    if pa.types.is_dictionary(column.type):
        return raw_column_text(column.dictionary).take(column.indices)
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType) and stored_type(kind) != kind:
        return raw_column_text(column.storage)
    if form_of(kind) == "list":
        return joined_lists(column, raw_column_text(column.flatten()))
    if is_binary(kind):
        return column.cast(pa.binary())
    if pa.types.is_floating(kind):
        column = float_text(column, python.RAW_EXACT_FLOATS)
    elif pa.types.is_duration(kind):
        column = column.cast(pa.int64())
    elif pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        column = pc.replace_substring_regex(column.cast(pa.string()), r"\.0+($|[Z+-])", r"\1")
    return column_text(column)
