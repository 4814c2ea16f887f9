"""The cells of an Arrow column without `Rule.CSV_SPELLING`: mostly Arrow's own text."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from manyhot.data.spelling import arrow
from manyhot.data.spelling.raw_python import EXACT_FLOATS


def column_text(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return column_text(column.dictionary).take(column.indices)
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType) and arrow.stored_type(kind) != kind:
        return column_text(column.storage)
    if arrow.form_of(kind) == "list":
        return arrow.joined_lists(column, column_text(column.flatten()))
    if arrow.is_binary(kind):
        return column.cast(pa.binary())
    if pa.types.is_floating(kind):
        column = arrow.float_text(column, EXACT_FLOATS)
    elif pa.types.is_duration(kind):
        column = column.cast(pa.int64())
    elif pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        column = pc.replace_substring_regex(column.cast(pa.string()), r"\.0+($|[Z+-])", r"\1")
    return arrow.column_text(column)
