"""Turn a Python value into its cell: the text that a CSV file would hold."""

import datetime
import decimal
import math
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from manyhot.data.cells import LIST_SEPARATOR
from manyhot.data.features.checks import EXACT_IN_FLOAT32, ROUNDED_ID, form_problem
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column

# Whole floats below this are exact. The others keep an exponent, which shows that they are not.
EXACT_FLOATS = 2.0**53
# Without `Rule.CSV_SPELLING`, all that fit an int64 are taken for exact.
RAW_EXACT_FLOATS = 2.0**63
# The zeros that end a clock's fraction: all of it, or its nanoseconds.
IDLE_ZEROS = r"(?:\.0+|(\.\d{6})000)($|[Z+-])"
# These would end a name among `name:value` tokens.
TOKEN_MARKS = r"[\x00-\x20:|]"
UUID_BYTES = 16
_MAX_RECORD_KEYS = 256
# Other decimals have an exponent, as Arrow writes them.
_LEAST_PLAIN, _MOST_PLAIN = 1e-6, 1e10
_LEAST_PLAIN_IN_PYTHON = 1e-4
_BYTES = (bytes, bytearray, memoryview)
_TEXTS = (str, *_BYTES)
_NO_TEXT = re.compile("[\x00-\x1f\udc80-\udcff]")
_MISSING = ("<NA>", "NaT")
_MICROSECOND = datetime.timedelta(microseconds=1)


class NoSpellingError(Exception):
    """A value has no text that is the same everywhere. The message goes after "holds"."""


def cell_text(value: Any) -> str:
    if isinstance(value, float):
        return float_text(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return str(value).lower() if isinstance(value, bool) else int.__repr__(value)
    if value is None:
        return ""
    if hasattr(value, "as_py"):
        return cell_text(value.as_py())
    if not holds_many(value):
        return _single_text(value)
    if (pairs := named_values(value)) is None:
        return LIST_SEPARATOR.join(map(cell_text, value))
    texts = ((token_name(name), token_name(amount)) for name, amount in pairs)
    return " ".join(f"{name}:{amount}" for name, amount in texts if amount)


def float_text(value: Any) -> str:
    size = abs(float(value))
    if size < EXACT_FLOATS and value.is_integer():
        return str(int(value))
    if type(value) is float and _LEAST_PLAIN_IN_PYTHON <= size < _MOST_PLAIN:
        return repr(value)
    if math.isnan(size):
        return ""
    if _LEAST_PLAIN <= size < _MOST_PLAIN:
        return np.format_float_positional(value)
    return np.format_float_scientific(value, trim="-", exp_digits=1)


def holds_many(value: Any) -> bool:
    if isinstance(value, _TEXTS) or getattr(value, "ndim", None) == 0:
        return False
    return isinstance(value, Collection)


def named_values(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The entries of a map, which Arrow hands over as pairs and Polars as keys and values."""
    if isinstance(value, Mapping):
        return value.items()
    if not isinstance(value, list | np.ndarray) or not len(value):
        return None
    if all(type(entry) is tuple and len(entry) == 2 for entry in value):
        return list(value)
    if all(isinstance(entry, Mapping) and entry.keys() == {"key", "value"} for entry in value):
        return [(entry["key"], entry["value"]) for entry in value]
    if any(isinstance(entry, Mapping) for entry in value[:1]):
        raise NoSpellingError("a list of records, which cannot be read")
    return None


def record_keys(rows: Sequence[Mapping[Any, Any]]) -> list[str] | None:
    """The keys of dicts that are records, or None if they are maps of names to numbers."""
    keys = dict.fromkeys(str(key) for row in rows for key in row)
    if not 0 < len(keys) <= _MAX_RECORD_KEYS:
        return None
    are_alike = all(len(row) == len(keys) for row in rows)
    has_words = any(isinstance(x, str) or holds_many(x) for row in rows for x in row.values())
    return list(keys) if are_alike or has_words else None


def nested_value(record: Any, path: str) -> Any:
    """What dicts within dicts hold under a name such as `user.age`, or None."""
    if not isinstance(record, Mapping):
        return None
    if path in record:
        return record[path]
    for key, value in record.items():
        if path == str(key):
            return value
        if path.startswith(f"{key}."):
            return nested_value(value, path.removeprefix(f"{key}."))
    return None


def form_of(value: Any) -> str | None:
    """Whether a value is a "list" or "weighted" names, as `Cells.forms` has it."""
    if hasattr(value, "as_py"):
        value = value.as_py()
    if not holds_many(value):
        return None
    return "list" if named_values(value) is None else "weighted"


def token_name(value: Any) -> str:
    """A value's text as part of one `name:value` token."""
    return re.sub(TOKEN_MARKS, lambda mark: f"%{ord(mark[0]):02X}", cell_text(value))


def interval_text(left: Any, right: Any, closed: str) -> str:
    opening = "[" if closed in ("left", "both") else "("
    closing = "]" if closed in ("right", "both") else ")"
    return f"{opening}{cell_text(left)}, {cell_text(right)}{closing}"


def seconds_of(durations: Any) -> Any:
    """NumPy's durations as seconds, to the microsecond, so that their unit does not matter."""
    return durations.astype("m8[us]") / np.timedelta64(1, "s")


def _single_text(value: Any) -> str:
    if isinstance(value, np.floating):
        return float_text(value if isinstance(value, np.float32) else float(value))
    if isinstance(value, _BYTES):
        return _bytes_text(bytes(value))
    if isinstance(value, np.timedelta64):
        return float_text(seconds_of(value))
    if isinstance(value, datetime.timedelta):
        return float_text(value // _MICROSECOND / 1e6)
    if isinstance(value, np.datetime64):
        return _moment_text(value)
    if isinstance(value, complex | np.complexfloating):
        raise NoSpellingError("a complex number. Complex data not supported")
    if isinstance(value, np.integer | np.bool_):
        return str(value).lower()
    if value is np.ma.masked or (isinstance(value, decimal.Decimal) and value.is_nan()):
        return ""
    if hasattr(value, "ndim"):
        return cell_text(value[()] if isinstance(value, np.ndarray) else value.item())
    if hasattr(value, "closed_left"):
        return interval_text(value.left, value.right, value.closed)
    kind = type(value)
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        raise NoSpellingError(f"an object of the type {kind.__name__}, which has no text")
    text = str(value)
    return "" if text in _MISSING else text


def _bytes_text(value: bytes) -> str:
    """pandas and Polars hand over a UUID as its bytes, so 16 that are no text count as one."""
    text = value.decode(errors="surrogateescape")
    is_uuid = len(value) == UUID_BYTES and _NO_TEXT.search(text)
    return str(uuid.UUID(bytes=value)) if is_uuid else text


def _moment_text(value: np.datetime64) -> str:
    if np.isnat(value):
        return ""
    if np.datetime_data(value.dtype)[0] in ("Y", "M", "W", "D"):
        return np.datetime_as_string(value, "D")
    is_fine = np.datetime_data(value.dtype)[0] == "ns"
    text = np.datetime_as_string(value, "ns" if is_fine else "us")
    return re.sub(IDLE_ZEROS, r"\1\2", text.replace("T", " "))


def raw_cell_text(value: Any) -> str:
    """The cell in a column without `Rule.CSV_SPELLING`: mostly the value's `str`."""
    if isinstance(value, float | np.floating):
        if value.is_integer() and abs(float(value)) < RAW_EXACT_FLOATS:
            return str(int(value))
        return str(value) if value == value else ""
    if isinstance(value, Mapping):
        return " ".join(f"{name}:{amount}" for name, amount in value.items())
    if isinstance(value, list | tuple | set | np.ndarray):
        return LIST_SEPARATOR.join(map(raw_cell_text, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str):
        return str.__str__(value)
    return "" if value is None or str(value) in _MISSING else str(value)


def speller(column: Column) -> Callable[[Any], str]:
    """What spells a request's values for one column. It refuses those that a frame would."""
    text_of = cell_text if Rule.CSV_SPELLING in column.rules else raw_cell_text

    def spell(value: Any) -> str:
        if type(value) is float:
            return text_of(value)
        if problem := form_problem(column, form_of(value)):
            raise NoSpellingError(problem)
        if column.large_ids and type(value) is np.float32 and abs(value) >= EXACT_IN_FLOAT32:
            raise NoSpellingError(f"{value}, {ROUNDED_ID}")
        return text_of(value)

    return spell
