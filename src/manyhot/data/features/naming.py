"""Say in words what a feature stands for. A model holds only hashes, so this takes a row of it."""

import calendar
import re

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.cells import LIST_SEPARATOR, Cells, cells_of
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn
from manyhot.data.kernels.values import DECIMAL, INTEGER

_EMPTY = "(empty)"
_CLOCK_PARTS = ("{day} {hour}", "{hour}", "{day}", "the month of {text}", "the year of {text}")


def feature_name(schema: Schema, cells: Cells, batch: Batch, feature: int) -> str:
    row = int(np.searchsorted(batch.offsets, feature, "right")) - 1
    cells, one = cells.slice(row, row + 1), batch.slice(row, row + 1)
    field = batch.fields[feature]
    place = int(feature - batch.offsets[row] - np.searchsorted(one.fields, field))
    if field < len(schema.columns):
        return _name(schema.columns[field], cells, place, batch.ids[feature])
    names = []
    for member in schema.crosses[field - len(schema.columns)]:
        column = schema.columns[number := schema.names.index(member)]
        ids = one.ids[one.fields == number]
        place, choice = divmod(place, len(ids) if column.holds_many else 1)
        names.append(_name(column, cells, choice, ids[choice]))
    return " \N{MULTIPLICATION SIGN} ".join(names)


def _name(column: Column, cells: Cells, place: int, id_: int) -> str:
    """`place` is the feature's number among those of its cell."""
    text = cells.cell(0, column.name).strip(" ")
    if column.role == "multi":
        pieces = re.split(f"[{re.escape(column.separator or '')}{LIST_SEPARATOR}]", text)
        values = [piece.strip(" ") for piece in pieces if piece.strip(" ")]
        return values[place] if values else _EMPTY
    if column.role == "weighted":
        names = [token.partition(":")[0] for token in re.split(r"[\s|]+", text)]
        found = np.flatnonzero(cells_of(names, [""], "").ids("") == id_)
        return names[found[0]] if len(found) else f"a range or pair among {text[:40]}"
    if column.role == "vector":
        return f"a range among {cells.shown(0, column.name)[:40]}"
    if column.role == "time":
        seconds = TimeColumn(column.name, column.date_order or "mdy").seconds(cells)[0]
        if not np.isnan(seconds):
            day, hour = calendar.day_name[int(seconds // 86_400 + 3) % 7], int(seconds // 3600 % 24)
            return _CLOCK_PARTS[place].format(day=day, hour=f"{hour:02}:00", text=text)
    if column.role in ("integer", "amount"):
        kind = cells.numbers(column.name)[0][0]
        if place or kind == DECIMAL or (kind == INTEGER and column.role == "amount"):
            return f"about {text}"
    return text or _EMPTY
