"""`hash_ids`: the IDs that the command gives to strings and other values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.data.features.encoder import Encoder
from manyhot.data.features.rules import RULES_OF_VERSION
from manyhot.data.features.schema import Column, Schema
from manyhot.data.formats.arrow import ArrowColumns
from manyhot.data.frame_columns import arrow_fields
from manyhot.data.kernels.values import EMPTY_ID
from manyhot.data.selection import Layout
from manyhot.data.spelling.arrow import form_of
from manyhot.data.spelling.python import NoSpellingError, holds_many, named_values
from manyhot.ragged import Ragged

_NAME = "values"
_SCHEMA = Schema(
    ("label",),
    None,
    # Users' tables hold these IDs, and name no rules.
    (Column(_NAME, "id", large_ids=True, rules=RULES_OF_VERSION[2]),),
    (),
    Layout("table", (_NAME,)),
    "logistic",
)


def hash_ids(values: Any) -> Tensor | Ragged:
    """The int64 ID that `manyhot train` gives each value of a column of IDs.

    `values` is a list, a Series, or an array of NumPy or Arrow. One value gives one ID, an array
    keeps its shape, and lists of values give a Ragged. A missing value has the ID of "", but
    within a list it is left out.

    >>> mh.hash_ids(["u7", "7"])[1] == mh.hash_ids(7)
    tensor(True)
    >>> mh.hash_ids([["a", "b"], [], ["c", None]]).lengths()
    tensor([2, 0, 1])
    """
    if isinstance(values, Tensor):
        values = values.numpy(force=True)
    if isinstance(values, Mapping | set) or hasattr(values, "columns"):
        raise TypeError(f"hash_ids takes one column of values, not a {type(values).__name__}")
    if isinstance(values, np.ndarray) and values.ndim != 1:
        return torch.from_numpy(_ids_of(values.ravel()).reshape(values.shape))
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        return torch.from_numpy(_ids_of([values])).view(())
    if not hasattr(values, "__len__"):
        values = list(values)
    lists = _as_lists(values)
    if lists is None:
        return torch.from_numpy(_ids_of(values))
    entries, lengths = lists
    ids = _ids_of(entries)
    is_present = ids.view(np.uint64) != EMPTY_ID
    ends = np.append(0, is_present.cumsum())[np.append(0, lengths.cumsum())]
    return Ragged(torch.from_numpy(ids[is_present]), torch.from_numpy(ends))


def _as_lists(values: Any) -> tuple[Any, Array] | None:
    """All entries and each row's number of them, if the values are lists."""
    is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
    if not is_arrow and getattr(values, "dtype", object) == np.dtype(object):
        # Arrow would give all entries one type, and round large integers beside a float.
        if not any(map(_is_list, values)):
            return None
        rows = [row if _is_list(row) else [row] for row in values]
        return [entry for row in rows for entry in row], np.array([*map(len, rows)])
    _, column = _as_arrow(values)
    if form_of(column.type) != "list":
        return None
    return pc.list_flatten(column), pc.list_value_length(column).fill_null(0).to_numpy()


def _is_list(value: Any) -> bool:
    return type(value) is not str and holds_many(value) and named_values(value) is None


def _as_arrow(values: Any) -> tuple[Any, Any]:
    selection = _SCHEMA.selection(labelled=False, others=[_NAME])
    try:
        (pair,) = arrow_fields(_NAME, values, selection)
    except NoSpellingError as error:
        raise TypeError(f"the values hold {error}") from None
    return pair


def _ids_of(values: Any) -> Array:
    """The command's own way from a column to its IDs. It uses no threads, to survive a fork."""
    field, column = _as_arrow(values)
    if form_of(column.type):
        raise TypeError("hash_ids takes single values or lists of them, and nothing deeper")
    table = pa.Table.from_arrays([column], schema=pa.schema([field]))
    columns = ArrowColumns(
        table.schema, _SCHEMA.selection(labelled=False, others=[_NAME]), "hash_ids"
    )
    encoder = Encoder(_SCHEMA)
    ids = np.empty(len(column), np.int64)
    done = 0
    while done < len(ids):
        block = table.slice(done, columns.block_rows)
        for batch in encoder.encode(columns.cells(block, first_record=done + 1, share_read=0)):
            ids[done : done + len(batch)] = batch.ids
            done += len(batch)
    return ids
